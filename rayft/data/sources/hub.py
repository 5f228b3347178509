"""Finds the files of a data set on the Hugging Face hub, at one commit.

An entry is `owner/name[:subset][@split]`, or `hf://datasets/owner/name[@revision]/path` for a file or a pattern.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path
from posixpath import basename
from typing import Any
from urllib.parse import unquote

from huggingface_hub import DatasetCard, HfApi, cached_assets_path, constants, hf_hub_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from rayft import storage
from rayft.data.sources.base import MIB, File, Use
from rayft.data.sources.hub_splits import choose_split, paths_by_split
from rayft.data.sources.listing import choose_data, data_suffix, matches_glob
from rayft.errors import InputError, first_line
from rayft.storage import hub_files
from rayft.storage.retries import has_passing_status

_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_SPLIT_ENTRY = re.compile(rf"{_REPO}(:(?P<subset>[^@]+))?(@(?P<split>[^/]+))?")
_PATH_ENTRY = re.compile(rf"{_REPO}(@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/]+))?/(?P<path>.+)")
_TIMEOUT_SECONDS = 30
# Start-up reads about this much anyway. In the hub's cache, such a data set also works offline.
_DOWNLOADED_BYTES = 2 * MIB


def could_be_on_hub(name: str) -> bool:
    """False for a path that exists, and for the name of a file."""
    if name.startswith(storage.HUB_PREFIX):
        return True
    return bool(_SPLIT_ENTRY.fullmatch(name)) and not data_suffix(name) and not os.path.lexists(name)


@dataclass(frozen=True)
class _Listing:
    commit: str
    sizes: dict[str, int]
    # The `configs` of the dataset card.
    subsets: Any
    # Why the hub was not asked, or did not answer.
    offline_reason: str = ""
    is_only_the_cache: bool = False


class Hub:
    """Resolves each data set's revision once, so that every node and every epoch reads the same bytes."""

    def __init__(self, revisions: Iterable[str] = (), commits: dict[str, str] | None = None) -> None:
        """`revisions` is the setting dataset_revision. A resumed run passes the `commits` of its first launch."""
        self._revisions = {repo: revision for repo, _, revision in (text.rpartition("=") for text in revisions)}
        self._earlier = commits or {}
        # By "owner/name@revision".
        self.commits: dict[str, str] = {}

    def check_revisions_were_used(self) -> None:
        repos = {key.partition("@")[0] for key in self.commits}
        if "" in self._revisions and len(repos) != 1:
            raise InputError(
                f"dataset_revision does not say which of {len(repos)} data sets on the hub it is for. "
                "Give it as owner/name=REVISION, or leave it out."
            )
        unused = self._revisions.keys() - repos - {""}
        if unused:
            raise InputError(f"dataset_revision names {min(unused)}, which is in neither dataset nor val_dataset.")

    def list_files(self, name: str, use: Use, version: int) -> tuple[list[File], list[str]]:
        """The files, and notes for the user."""
        entry = name.removeprefix(storage.HUB_PREFIX)
        match = _SPLIT_ENTRY.fullmatch(entry) or _PATH_ENTRY.fullmatch(entry)
        if not match:
            raise InputError(f"{name} is no data set. Give owner/name, or hf://datasets/owner/name/FILE.")
        repo = match["repo"]
        asked = match.groupdict()
        listing = self._listing(repo, unquote(asked.get("revision") or ""))
        notes: list[str] = []
        if "path" in asked:
            paths, notes = _named_paths(name, asked["path"], listing.sizes, version)
        else:
            splits, left_out = paths_by_split(repo, asked["subset"], listing.subsets, list(listing.sizes), version)
            paths = splits[choose_split(entry, asked["split"], use, available=list(splits))]
            if left_out:
                notes.append(f"{repo}: as in `datasets`, {left_out[0]} is in no split; {len(left_out)} in all.")
        absent = [path for path in paths if path not in listing.sizes]
        if absent:
            cure = f"Give hf://datasets/{repo}/PATTERN."
            raise InputError(f"The card of {repo} names {absent[0]}, which it lacks. {cure}")
        if name == entry and os.path.isdir(repo.partition("/")[0]):
            notes.append(f"There is no path {name}, so it is read from the Hugging Face hub.")
        if listing.is_only_the_cache:
            notes.append(f"{repo} is read from the hub's cache, which may hold only some of its files.")

        root = f"{storage.HUB_PREFIX}{repo}@{listing.commit}/"
        files = [File(name=root + path, location=root + path, size=listing.sizes[path]) for path in paths]
        _cache_if_small(repo, listing, paths, files)
        return files, notes

    def _listing(self, repo: str, revision: str) -> _Listing:
        revision = revision or self._revisions.get(repo) or self._revisions.get("") or "main"
        key = f"{repo}@{revision}"
        listing = _fetch_listing(repo, self.commits.get(key) or self._earlier.get(key) or revision)
        self.commits[key] = listing.commit
        return listing


def _named_paths(name: str, pattern: str, sizes: dict[str, int], version: int) -> tuple[list[str], list[str]]:
    """Those of a file, a folder or a pattern, and notes for the user."""
    if pattern in sizes:
        return [pattern], []
    folder = f"{pattern.rstrip('/')}/"
    in_folder = {path.removeprefix(folder): size for path, size in sizes.items() if path.startswith(folder)}
    if in_folder:
        relative, notes = choose_data(name, in_folder, version)
        return [folder + path for path in relative], notes
    paths = [path for path in sizes if matches_glob(path, pattern) and not basename(path).startswith(".")]
    if not paths:
        some = ", ".join([path for path in sizes if data_suffix(path)][:5])
        raise InputError(f"No file matches {name}. The data set has files such as: {some or 'none'}.")
    return paths, []


def _fetch_listing(repo: str, revision: str) -> _Listing:
    if constants.HF_HUB_OFFLINE:
        return _cached_listing(repo, revision, "HF_HUB_OFFLINE is set")
    try:
        # Without a revision, the address is one that mirrors of the hub also have.
        asked = None if revision == "main" else revision
        ask = partial(HfApi().dataset_info, repo, revision=asked, files_metadata=True, timeout=_TIMEOUT_SECONDS)
        # A hub that does not answer at all may mean that this machine is offline, which the cache is for.
        info = storage.retrying(ask, repo, passes=has_passing_status)
    except GatedRepoError:
        raise hub_files.gated(repo) from None
    except RevisionNotFoundError:
        raise InputError(f"{repo} has no revision {revision}. Give a branch, a tag or a commit that it has.") from None
    except RepositoryNotFoundError:
        raise InputError(
            f"{repo} is neither a path nor a dataset on the Hugging Face hub. A private one needs HF_TOKEN. If it is "
            f"on ModelScope, run `modelscope download --dataset {repo} --local_dir DIR` and give its files."
        ) from None
    except Exception as error:  # The hub's client passes on the errors of its HTTP library.
        return _cached_listing(repo, revision, f"the Hugging Face hub did not answer ({first_line(error)})")
    sizes = {
        entry.rfilename: entry.size or 0 for entry in sorted(info.siblings or (), key=lambda entry: entry.rfilename)
    }
    listing = _Listing(
        commit=str(info.sha), sizes=sizes, subsets=info.card_data.get("configs") if info.card_data else None
    )
    with suppress(OSError):  # The cache may be read-only.
        for name in {revision, listing.commit}:
            storage.write_json(str(_listing_file(repo, name)), asdict(listing))
    return listing


def _listing_file(repo: str, revision: str) -> Path:
    folder = cached_assets_path("rayft", namespace="datasets", subfolder=repo)
    return folder / f"{sha256(revision.encode()).hexdigest()[:16]}.json"


def _cached_listing(repo: str, revision: str, reason: str) -> _Listing:
    """What the hub last answered, unless the cache has another commit. Otherwise the files in the cache."""
    folder = Path(constants.HF_HUB_CACHE, f"datasets--{repo.replace('/', '--')}")
    reference = folder / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    with suppress(OSError, ValueError, TypeError):
        return _Listing(**json.loads(_listing_file(repo, commit).read_text()) | {"offline_reason": reason})
    snapshot = folder / "snapshots" / commit
    if not snapshot.is_dir():
        raise InputError(f"{repo} is no path and is not in the hub's cache, and {reason}. {_download_advice(repo)}")
    paths = sorted(path for path in snapshot.rglob("*") if path.is_file())
    card = snapshot / "README.md"
    return _Listing(
        commit=commit,
        sizes={path.relative_to(snapshot).as_posix(): path.stat().st_size for path in paths},
        subsets=DatasetCard.load(card).data.get("configs") if card.is_file() else None,
        offline_reason=reason,
        is_only_the_cache=True,
    )


def _download_advice(repo: str) -> str:
    return f"To use it offline, first run `hf download {repo} --repo-type dataset` on each node."


def _cache_if_small(repo: str, listing: _Listing, paths: list[str], files: list[File]) -> None:
    """Offline, it raises `InputError` for a file that the cache lacks."""
    missing = [path for path, file in zip(paths, files, strict=True) if not hub_files.cached_path(file.location)]
    if missing and listing.offline_reason:
        problem = f"{missing[0]} of {repo} is not in the hub's cache, and {listing.offline_reason}."
        raise InputError(f"{problem} {_download_advice(repo)}")
    if sum(file.size for file in files) > _DOWNLOADED_BYTES:
        return
    for path in missing:
        # Reading by range follows, and names the cause of any failure.
        with suppress(Exception):
            hf_hub_download(repo, path, repo_type="dataset", revision=listing.commit)
