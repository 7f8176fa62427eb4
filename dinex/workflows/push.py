"""The command `push`: upload a model directory to the Hugging Face hub."""

from dinex.errors import InputError, RunError
from dinex.models.manifest import MANIFEST_FILE, MODEL_CARD_FILE, Manifest
from dinex.models.model_directory import ModelDirectory
from dinex.runtime.failures import summarize_error


def describe_private_content(manifest: Manifest) -> list[str]:
    """Return a sentence for each thing in the model that its owner may not expect to publish."""
    notices = []
    if manifest.prompts:
        notices.append("It holds training rows as demonstrations, in dinex.json.")
    if manifest.endpoint:
        notices.append(f"It holds the endpoint's URL, {manifest.endpoint['url']}, and no key.")
    return notices


def push_model(model: ModelDirectory, repository: str, *, is_public: bool) -> str:
    """Upload the files of `model`, and return the repository's URL. Other files stay local."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HFValidationError

    api = HfApi()
    try:
        url = api.create_repo(repository, private=not is_public, exist_ok=True)
        if not is_public and not api.model_info(url.repo_id).private:
            raise InputError(f"{url.repo_id} exists and is public; to upload to it, add --public")
        network_files = model.manifest.compute_file_hashes(model.root)
        api.upload_folder(
            repo_id=url.repo_id,
            folder_path=model.root,
            allow_patterns=[MANIFEST_FILE, MODEL_CARD_FILE, *network_files],
            commit_message=f"Upload the DINEX model {model.hash}",
        )
    except HFValidationError as error:
        raise InputError(summarize_error(error)) from error
    except OSError as error:
        raise RunError(
            f"cannot upload to {repository}: {summarize_error(error)}. HF_TOKEN must be a token "
            "that can write to it"
        ) from error
    return str(url)
