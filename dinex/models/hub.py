"""Download a model directory from the Hugging Face hub."""

import re
from pathlib import Path

from dinex.errors import InputError
from dinex.models.manifest import MANIFEST_FILE, Manifest
from dinex.progress import DelayedProgressBar

_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[\w./-]+))?")


def is_hub_id(location: str) -> bool:
    """Whether `location` is OWNER/NAME[@REVISION], and not a mistyped path such as runs/NAME."""
    return bool(_HUB_ID.fullmatch(location)) and not Path(location.partition("/")[0]).exists()


def download_model(hub_id: str) -> Path:
    """Return the cached directory of the model `hub_id`."""
    from huggingface_hub import hf_hub_download, snapshot_download

    repository, _, revision = hub_id.partition("@")
    try:
        directory = Path(
            hf_hub_download(repository, MANIFEST_FILE, revision=revision or None)
        ).parent
        manifest = Manifest.load(directory)
        if manifest.endpoint:
            raise InputError(
                f"{hub_id} sends rows and DINEX_ENDPOINT_KEY to {manifest.endpoint.get('url')}. "
                f"If you trust that URL, run `hf download {repository} --local-dir DIRECTORY`, and "
                "load the directory"
            )
        snapshot_download(
            repository,
            revision=directory.name,
            allow_patterns=[f"{name}/*" for name in manifest.get_network_directories()],
            tqdm_class=DelayedProgressBar,
        )
    except OSError as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"{hub_id} is not a model directory, and its download from the hub failed: {cause}"
        ) from error
    return directory
