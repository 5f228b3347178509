"""Checks each node that may get work, before any weight is loaded."""

from __future__ import annotations

import os
import pickle
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rayft import storage
from rayft.checkpoint.lease import LEASE_FILE
from rayft.cluster.autoscaler import Resources
from rayft.credentials import Credentials
from rayft.errors import InputError, TrainingError, first_line

_SHARE = "Mount it at the same path on every node"
_FILES_CHECKED = 32
# Ray tells that a process died before it tells that its node did.
_NEWS_SECONDS = 30


@dataclass(frozen=True)
class Needs:
    """What a tokenizer needs is the data. A worker needs all of it."""

    credentials: Credentials
    packages: tuple[str, ...]
    # Locations, with their sizes as the driver saw them.
    data: dict[str, int]
    model: str
    revision: str | None
    output_dir: str | None
    # A checkpoint or an adapter.
    start: str | None
    is_worker: bool = True


def spread(files: dict[str, int]) -> dict[str, int]:
    """A few of the data's files, from all over it. The hub's are fetched whole, which is too much for a check."""
    names = [name for name in files if not name.startswith("hf://")]
    return {name: files[name] for name in [*names[:: len(names) // _FILES_CHECKED + 1], *names[-1:]]}


def problems(needs: Needs) -> Iterator[str]:
    needs.credentials.adopt()
    for location, size in needs.data.items():
        cure = f"{_SHARE}, ship it with `ray job submit --working-dir`, or use s3:// or gs://."
        yield from _attempt(f"cannot read {location}", cure, _check_file, location, size)
    if not needs.is_worker:
        return
    cure = f"{_SHARE}." if os.path.isabs(needs.model) else f"Download it to a folder. {_SHARE}."
    yield from _attempt(f"cannot read the model {needs.model}", cure, _check_model, needs.model, needs.revision)
    cure = f"{_SHARE}, or use s3:// or gs://."
    if needs.output_dir:
        yield from _attempt(f"does not share output_dir {needs.output_dir}", cure, _check_output, needs.output_dir)
    if needs.start:
        yield from _attempt(f"cannot read {needs.start}", cure, _check_folder, needs.start)


def _attempt(what: str, cure: str, check: Callable[..., object], *arguments: Any) -> Iterator[str]:
    try:
        check(*arguments)
    except FileNotFoundError:
        yield f"{what}. {cure}"
    except Exception as error:  # The hub's client passes on the errors of its HTTP library.
        yield f"{what} ({first_line(error)}). {cure}"


def _check_file(location: str, size: int) -> None:
    with storage.open_file(location) as file:
        if file.size() != size:
            raise ValueError(f"there it has {file.size():,} bytes, not {size:,}")


def _check_folder(location: str) -> None:
    if not storage.children(location):
        raise FileNotFoundError


def _check_model(model: str, revision: str | None) -> None:
    if os.path.isabs(model) or storage.is_uri(model):
        storage.read(storage.join(model, "config.json"))
    else:
        from huggingface_hub import hf_hub_download

        hf_hub_download(model, "config.json", revision=revision)


def _check_output(output_dir: str) -> None:
    """The driver's lease is the marker. A network file system may take a moment to show it."""
    deadline = time.monotonic() + 5
    while not storage.exists(lease := storage.join(output_dir, LEASE_FILE)) and time.monotonic() < deadline:
        time.sleep(0.5)
    storage.read(lease)
    storage.write(trial := storage.join(output_dir, f".{uuid.uuid4().hex}"), b"")
    storage.remove(trial)


def _inspector() -> tuple[Callable[..., dict[str, str]], Callable[..., list[str]]]:
    """Nested functions are pickled whole, so these run on a node that lacks rayft."""

    def versions(packages: tuple[str, ...]) -> dict[str, str]:
        import hashlib
        import importlib.metadata
        import importlib.util
        import pathlib

        found = {}
        for name in packages:
            try:
                # The head may well have torch's build for CPUs.
                found[name] = importlib.metadata.version(name).partition("+")[0]
            except importlib.metadata.PackageNotFoundError:
                found[name] = "none"
        # Its code counts, since it is often installed from a commit or shipped with the job.
        spec = importlib.util.find_spec("rayft")
        files = sorted(pathlib.Path(spec.origin).parent.rglob("*.py")) if spec and spec.origin else []
        digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]
        return found | {"rayft": f"code {digest}" if files else "none"}

    def inspect(wanted: dict[str, str], needs: bytes | None, device: str | None) -> list[str]:
        found = versions(tuple(wanted))
        if differ := [f"{name}: {found[name]}, not {wanted[name]}" for name in wanted if found[name] != wanted[name]]:
            cure = "Give all nodes one image, or install through a runtime environment."
            return [f"has other packages than the driver ({'; '.join(differ)}). {cure}"]
        from rayft.cluster import hardware, nodes

        told = list(nodes.problems(pickle.loads(needs))) if needs else []
        try:
            if device:
                hardware.describe_device(device)
        except nodes.InputError as error:
            told.append(f"cannot use its {device}: {error}")
        except Exception as error:  # A driver may raise anything.
            cure = "Check its driver, and that its torch is built for the device."
            told.append(f"cannot use its {device} ({nodes.first_line(error)}). {cure}")
        return told

    return versions, inspect


class NodeChecks:
    """Each node is checked once."""

    def __init__(self, needs: Needs, worker: Resources) -> None:
        self._needs, self._worker = needs, worker
        self._device = next((name for name in ("GPU", "NPU") if name in worker), None)
        self._driver = ray.get_runtime_context().get_node_id()
        self._checked = set() if self._device else {self._driver}

    def run(self, group: Any, holders: list[str], minutes: float) -> Iterator[None]:
        """`holders` are the nodes of the workers' bundles in the placement group, where a device can be tried."""
        nodes = [
            n for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU") and n["NodeID"] not in self._checked
        ]
        if not nodes:
            return
        versions, inspect = _inspector()
        wanted = {name: version for name, version in versions(self._needs.packages).items() if version != "none"}
        pending = {self._start(inspect, wanted, node, group, holders): node for node in nodes}
        deadline, found = time.monotonic() + 60 * minutes, []
        while pending:
            if time.monotonic() > deadline:
                silent = ", ".join(map(_name, pending.values()))
                raise TrainingError(f"No answer within wait_minutes, {minutes:g}, from {silent}. See its logs.")
            for answer in ray.wait(list(pending), num_returns=len(pending), timeout=0.1)[0]:
                node = pending.pop(answer)
                found += [f"The node {_name(node)} {problem}" for problem in _result(answer, node["NodeID"])[:3]]
                self._checked.add(node["NodeID"])
            yield None
        if found:
            raise InputError("\n".join(found[:6] + [f"There are {len(found) - 6} more."] * (len(found) > 6)))

    def _start(self, inspect: Any, wanted: dict[str, str], node: Any, group: Any, holders: list[str]) -> Any:
        identity, is_worker = node["NodeID"], self._worker.keys() <= node["Resources"].keys()
        needs = None if identity == self._driver else pickle.dumps(replace(self._needs, is_worker=is_worker))
        options: dict[str, Any] = {"label_selector": {"ray.io/node-id": identity}}
        if device := self._device if identity in holders else None:
            options = {"num_gpus": 1} if device == "GPU" else {"resources": {device: 1}}
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group, holders.index(identity))
        # One call per process, which then takes the keys and the device with it.
        return ray.remote(num_cpus=0, max_calls=1, max_retries=0, **options)(inspect).remote(wanted, needs, device)


def _result(answer: Any, node: str) -> list[str]:
    try:
        return ray.get(answer)
    except ray.exceptions.RayTaskError as error:
        return [f"cannot run rayft ({first_line(error.cause)}). Install it there."]
    except ray.exceptions.RuntimeEnvSetupError as error:
        return [f"cannot set up the job's runtime environment: {str(error).strip()[-1000:]}"]
    except ray.exceptions.WorkerCrashedError:
        time.sleep(_NEWS_SECONDS)
        if any(entry["NodeID"] == node and entry["Alive"] for entry in ray.nodes()):
            return ["crashed in its check. See its logs, its device's driver and its free memory."]
    except ray.exceptions.OutOfMemoryError:
        return ["ran out of memory in its check. End what else runs on it."]
    except ray.exceptions.RayError:
        pass
    return []  # It has gone away, as spot nodes do.


def _name(node: dict[str, Any]) -> str:
    return f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}, id {node['NodeID'][-8:]})"
