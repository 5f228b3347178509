"""push_to_hub: uploads a finished run's model. The token is the hub client's own: HF_TOKEN, or `hf auth login`."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi

from rayft import storage
from rayft.checkpoint.format import Run
from rayft.config import Config
from rayft.errors import InputError, TrainingError, command_to_resume, first_line
from rayft.storage.retries import has_passing_status


def open_repository(config: Config) -> str:
    """Makes the repository if there is none, so that a missing right shows before training. Returns its id."""
    name = config.hub_model_id or storage.basename(storage.absolute(config.output_dir))
    hub = HfApi()

    def create() -> tuple[str, bool | None]:
        repo_id = hub.create_repo(name, private=config.hub_private_repo, exist_ok=True).repo_id
        return repo_id, hub.model_info(repo_id).private

    try:
        repo_id, is_private = storage.retrying(create, name, passes=has_passing_status)
    except Exception as error:  # The hub's client passes on the errors of its HTTP library.
        cure = "Check --hub_model_id, and that HF_TOKEN may write there. Or use --push_to_hub false."
        raise InputError(f"Cannot create {name} on the hub: {first_line(error)}\n{cure}") from error
    if config.hub_private_repo and not is_private:
        raise InputError(f"{repo_id} is public. Choose another --hub_model_id, or add --hub_private_repo false.")
    return repo_id


def push_to_hub(config: Config, model_dir: str) -> str:
    """One commit, of only the files that the run has written. Returns the repository's id."""
    try:
        repo_id = open_repository(config)
        names = Run.read(storage.parent(model_dir)).model_files or list(storage.file_sizes(model_dir))
        with storage.ScratchFolder() as scratch:
            files = [CommitOperationAdd(name, _local_file(model_dir, name, scratch)) for name in names]
            commit = partial(HfApi().create_commit, repo_id, files, commit_message="Upload a model trained with rayft")
            storage.retrying(commit, repo_id, passes=has_passing_status)
    except Exception as error:
        cure = f"The model is in {model_dir}. Run {command_to_resume(overwrites=True)} to upload it."
        raise TrainingError(f"The upload failed: {first_line(error)}\n{cure}") from error
    return repo_id


def _local_file(model_dir: str, name: str, scratch: Path) -> Path:
    if not storage.is_uri(model_dir):
        return Path(model_dir, name)
    path = scratch / name
    path.parent.mkdir(parents=True, exist_ok=True)
    storage.download(storage.join(model_dir, name), path)
    return path
