"""Ray's provider of local processes as nodes, with a runtime environment directory for each."""

import functools
import uuid
from unittest import mock

from ray._private import parameter
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider


class LocalNodeProvider(FakeMultiNodeProvider):
    """A node unpacks a job's working directory over any earlier copy.

    In a shared directory, a new node would thus delete the one in which the driver runs.
    """

    def _create_node_with_resources_and_labels(self, *arguments):
        create_parameters = functools.partial(
            parameter.RayParams, runtime_env_dir_name=uuid.uuid4().hex
        )
        with self.lock, mock.patch.object(parameter, "RayParams", create_parameters):
            super()._create_node_with_resources_and_labels(*arguments)
