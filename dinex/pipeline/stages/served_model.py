"""Prevent one stage from mixing the completions of two models that an endpoint served."""

from dinex.errors import RunError
from dinex.storage.store import Artifact

_SERVED_MODEL_FILE = "served-model.json"


class ServedModelCheck:
    """Compares the model that each response reports with the one recorded in `artifact`.

    `section` is the job's or study's section that configures the endpoint.
    """

    def __init__(self, artifact: Artifact, section: str) -> None:
        self._artifact, self._section = artifact, section
        self._expected_model: str | None = None

    def __call__(self, reported_model: str) -> None:
        if self._expected_model is None:
            self._expected_model = self._record_model(reported_model)
        if reported_model != self._expected_model:
            raise RunError(
                f"the endpoint reports the model {reported_model!r}, but earlier completions came "
                f"from {self._expected_model!r}. Set {self._section}.endpoint.revision to a new "
                f"label to generate all of them again, or {self._section}.endpoint."
                "allow_model_change=true to mix them"
            )

    def _record_model(self, reported_model: str) -> str:
        """Return the model of the finished shards. With none, record `reported_model`."""
        file_names = self._artifact.list_files()
        if _SERVED_MODEL_FILE in file_names and any(
            name.startswith("shard-") for name in file_names
        ):
            return str(self._artifact.read_json(_SERVED_MODEL_FILE))
        self._artifact.write_json(_SERVED_MODEL_FILE, reported_model)
        return reported_model
