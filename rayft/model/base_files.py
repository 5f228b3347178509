"""Finds the base model's files that are no weights, and copies them as they are.

Saving them anew would give the formats of this version of transformers, which other versions and tools misread.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from huggingface_hub import HfApi, hf_hub_download, try_to_load_from_cache
from transformers.dynamic_module_utils import get_relative_imports

from rayft.errors import InputError, first_line
from rayft.storage.models import loadable

if TYPE_CHECKING:
    from rayft.config import Config

_PROCESSOR_FILES = "*processor_config.json"
TOKENIZER_AND_PROCESSOR_FILES = [
    "tokenizer.json",
    "tokenizer.*.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "tokenizer.model.v*",
    "*.tiktoken",
    "tekken.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    _PROCESSOR_FILES,
    "*_tokenizer_config.json",
    # A processor keeps each further tokenizer in a folder.
    "*_tokenizer/*.json",
    "*_tokenizer/*.txt",
    "*_tokenizer/*.model",
]
CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
_HUB_TIMEOUT_SECONDS = 10


def fetch_base_folder(config: Config, warn: Callable[[str], None]) -> Path:
    """The local folder of a model that was just loaded. Loading fetches only some of a hub model's files."""
    location = loadable(config.model)
    if os.path.isdir(location):
        return Path(location)
    revision = config.model_revision or None
    cached_config = try_to_load_from_cache(location, CONFIG_FILE, revision=revision)
    if not isinstance(cached_config, str):
        raise InputError(f"{location} is no longer in the hub's cache. Run the command again.")
    # The cache keeps the file as snapshots/COMMIT/config.json.
    snapshot = Path(cached_config).parent
    try:
        _download_small_files(location, snapshot)
    except Exception as error:  # Each version of the hub's client has other errors for a hub that does not answer.
        # Loading has fetched what a text model needs.
        if "text_config" in read_json(snapshot / CONFIG_FILE) and not any(snapshot.glob(_PROCESSOR_FILES)):
            warn(
                f"The processor files of {location} cannot be fetched ({first_line(error)}), so the result will "
                "lack them. To use it with images or audio, copy them from the hub."
            )
    return snapshot


def _download_small_files(model: str, snapshot: Path) -> None:
    commit = snapshot.name
    patterns = [*TOKENIZER_AND_PROCESSOR_FILES, GENERATION_FILE, "*.py"]
    for file in HfApi().model_info(model, revision=commit, timeout=_HUB_TIMEOUT_SECONDS).siblings or []:
        name = PurePosixPath(file.rfilename)
        if any(name.match(pattern) for pattern in patterns) and not (snapshot / name).exists():
            hf_hub_download(model, file.rfilename, revision=commit)


def copy_base_files(base: Path, folder: Path, tokenizer: Any, *, with_config: bool) -> None:
    """The tokenizer's, the processor's and the generation settings, and the Python code that these name."""
    patterns = [*TOKENIZER_AND_PROCESSOR_FILES, *tokenizer.vocab_files_names.values(), GENERATION_FILE]
    if with_config:
        patterns.append(CONFIG_FILE)
    paths = {path for pattern in patterns for path in base.glob(pattern) if path.is_file()}
    settings_files = [path for path in paths if path.name.endswith("config.json")]
    for path in paths | remote_code(base, settings_files):
        target = folder / path.relative_to(base)
        target.parent.mkdir(parents=True, exist_ok=True)
        # Only the content: the hub's cache holds links, and its files may be read-only.
        shutil.copyfile(path, target)


def copy_adapters_tokenizer(folder: Path, tokenizer: Any) -> None:
    """In place of the base's, if `tokenizer` was loaded from an adapter's folder."""
    source = Path(tokenizer.name_or_path)
    if not (source / "adapter_config.json").is_file():
        return
    for name in ("special_tokens_map.json", "added_tokens.json"):
        (folder / name).unlink(missing_ok=True)
    copy_base_files(source, folder, tokenizer, with_config=False)


def remote_code(base: Path, settings_files: Iterable[Path]) -> set[Path]:
    """The modules that an `auto_map` names, and all that they import. Other scripts in the folder are not needed."""
    waiting = [(base, module) for path in settings_files for module in _auto_map_modules(read_json(path))]
    found: set[Path] = set()
    while waiting:
        package, module = waiting.pop()
        for path in _module_files(package, module):
            if path.is_relative_to(base) and path.is_file() and path not in found:
                found.add(path)
                waiting += [(path.parent, imported) for imported in get_relative_imports(path)]
    return found


def _module_files(package: Path, module: str) -> list[Path]:
    """Where `from .MODULE import ...` may lead. Each further dot at the start goes one folder up."""
    while module.startswith("."):
        package = package.parent
        module = module.removeprefix(".")
    path = package / module.replace(".", "/")
    return [path.with_name(f"{path.name}.py"), path / "__init__.py"]


def _auto_map_modules(settings: dict[str, Any]) -> list[str]:
    auto_map = settings.get("auto_map") or {}
    # A tokenizer has a list: its slow class and its fast one.
    entries = list(auto_map.values()) if isinstance(auto_map, dict) else [auto_map]
    classes = [name for entry in entries for name in (entry if isinstance(entry, list) else [entry])]
    # "org/repo--module.Class" is code in another repository.
    modules = [name.rpartition(".")[0] for name in classes if name and "--" not in name]
    for part in settings.values():
        if isinstance(part, dict):
            modules += _auto_map_modules(part)
    return modules


def read_json(path: Path) -> dict[str, Any]:
    """A missing file counts as empty."""
    if not path.is_file():
        return {}
    try:
        return json.loads(path.read_text("utf-8"))
    except ValueError as error:
        raise InputError(f"{path} is not JSON: {first_line(error)}. Repair or remove it.") from None


def update_json(path: Path, changes: dict[str, Any]) -> None:
    """The file stays the same to the byte if it already has these values."""
    replace_json(path, read_json(path) | changes)


def replace_json(path: Path, content: dict[str, Any]) -> None:
    """The file stays the same to the byte if it already has this content."""
    if content != read_json(path):
        path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8")
