"""Jobs and servers on a cluster that scales from zero. Each check ends with no worker node."""

import pytest
from support.autoscaled_cluster import run_checks
from support.commands import can_isolate

pytestmark = pytest.mark.skipif(not can_isolate(), reason="needs a network namespace")


@pytest.mark.long
def test_augment_pool_grows_to_three_nodes(tmp_path):
    run_checks(tmp_path, "augment")


@pytest.mark.cluster
@pytest.mark.parametrize("name", ["training", "infeasible", "serving", "gpu"])
def test_cluster_scales_from_zero(tmp_path, name):
    run_checks(tmp_path, name)
