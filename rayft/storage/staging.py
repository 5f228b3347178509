"""Fills a folder elsewhere, and then puts it in its place."""

from __future__ import annotations

import json
import os
import shutil
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from rayft.errors import first_line
from rayft.storage import operations
from rayft.storage.locations import is_uri, join
from rayft.storage.scratch import ScratchFolder

# A folder that has this file is not whole. It lists the files that rayft was about to write or to remove there.
UNFINISHED_FILE = ".rayft-unfinished"


@contextmanager
def staged_folder(location: str, added_later: Sequence[str] = ()) -> Iterator[Path]:
    """A local folder to fill. If the block succeeds, its files go to `location`.

    They replace only what an earlier call has left unfinished. A caller that names files as `added_later` removes
    `UNFINISHED_FILE` itself.
    """
    operations.check_fence(location)
    scratch = ScratchFolder() if is_uri(location) else None
    if scratch:
        folder = scratch.path
        remove_folder = scratch.close
    else:
        target = Path(os.path.realpath(location))
        folder = target.with_name(f".{target.name}.rayft-partial")
        remove_folder = partial(shutil.rmtree, folder, ignore_errors=True)
        remove_folder()
        folder.mkdir(parents=True)
    try:
        yield folder
        _apply_umask(folder)
    except BaseException:
        remove_folder()
        raise
    try:
        _publish(folder, location, added_later)
    except OSError as error:
        folder = scratch.keep() if scratch else folder
        kept = f"The files are kept in {folder} on {socket.gethostname()}"
        raise OSError(f"{kept}, since storing them failed: {first_line(error)}") from error
    remove_folder()


def _publish(folder: Path, location: str, added_later: Sequence[str]) -> None:
    paths = list(operations.file_sizes(str(folder)))
    all_paths = [*paths, *added_later]
    remove_unfinished(location)
    in_the_way = operations.file_sizes(location).keys() & all_paths
    if in_the_way:
        raise FileExistsError(f"{join(location, min(in_the_way))} is in the way")
    if not is_uri(location):
        if added_later:
            mark_unfinished(str(folder), all_paths)
        operations.check_fence(location)
        # A mounted bucket cannot rename a folder, and nothing can be renamed onto a mount point.
        with suppress(OSError):
            folder.rename(os.path.realpath(location))
            return
    mark_unfinished(location, all_paths)
    for path in paths:
        operations.upload(folder / path, join(location, path))
    if not added_later:
        operations.remove(join(location, UNFINISHED_FILE))


def remove_unfinished(location: str) -> None:
    listed = unfinished_files(location)
    if listed is not None:
        # Only files that are in the folder, whatever the list says.
        present = [path for path in operations.file_sizes(location) if path in listed or is_partial(path)]
        operations.remove_files(location, [*present, UNFINISHED_FILE])


def is_partial(path: str) -> bool:
    """Whether this is what a process that was killed has left of a file."""
    return path.endswith(".rayft-partial")


def mark_unfinished(location: str, paths: list[str]) -> None:
    operations.write_json(join(location, UNFINISHED_FILE), paths)


def unfinished_files(location: str) -> list[str] | None:
    """Those that rayft was writing or removing in this folder. None if it was doing neither."""
    try:
        return list(json.loads(operations.read(join(location, UNFINISHED_FILE)) or "[]"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, TypeError):
        return []


def _apply_umask(folder: Path) -> None:
    """safetensors makes its files private, whatever the umask. The mode of the new folder shows the umask."""
    allowed = folder.stat().st_mode
    for entry in folder.iterdir():
        default_mode = 0o777 if entry.is_dir() else 0o666
        with suppress(OSError):  # A mounted bucket has no modes.
            entry.chmod(default_mode & allowed)
