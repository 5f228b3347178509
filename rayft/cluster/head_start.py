"""Start-up is mostly imports: the driver's, then the controller's, then the workers'. This runs them side by side.

Ray makes an actor of an unused process that has the same runtime environment. If none has, it starts a new one.
"""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import ray
from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR

from rayft.cluster.connection import connect, find_head
from rayft.cluster.hardware import this_machine
from rayft.cluster.preloading import TRAIN_MARK, WARMING, import_quickly, worker_variables
from rayft.config import Config
from rayft.report.logs import captured_output

_UNUSED_SECONDS = 120


@contextmanager
def head_start(config: Config) -> Iterator[None]:
    """Starts the private Ray, if the run needs one, before the driver imports torch."""
    if find_head(config.address) != "local":
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(captured_output())
        warming = stack.enter_context(tempfile.NamedTemporaryFile(prefix="rayft-"))
        hook = {WORKER_PROCESS_SETUP_HOOK_ENV_VAR: "rayft.cluster.preloading.preload", WARMING: warming.name}
        stack.enter_context(mock.patch.dict(os.environ, hook))
        cluster = stack.enter_context(connect("local"))
        # A worker's imports may fix which devices it sees, before Ray Train has told it.
        if this_machine()[0].keys().isdisjoint({"GPU", "NPU"}):
            _prestart(min(config.worker_range()[0], cluster.cores or 1), TRAIN_MARK | worker_variables(on_cpu=True))
        _prestart(1, TRAIN_MARK)
        import_quickly("rayft.run.train")
        warming.close()
        # Ray Train's barrier, while the driver checks the data and the model.
        _prestart(1, TRAIN_MARK)
        yield


def _prestart(count: int, variables: dict[str, str]) -> None:
    """Ray has a request for this, and no function that sends it."""
    import grpc
    from ray._private.grpc_utils import init_grpc_channel
    from ray.core.generated import node_manager_pb2, node_manager_pb2_grpc

    context, [node] = ray.get_runtime_context(), ray.nodes()
    environment = dict(context.runtime_env)
    environment["env_vars"] = environment["env_vars"] | variables
    request = node_manager_pb2.PrestartWorkersRequest(
        job_id=bytes.fromhex(context.get_job_id()), num_workers=count, keep_alive_duration_secs=_UNUSED_SECONDS
    )
    request.runtime_env_info.serialized_runtime_env = json.dumps(environment, sort_keys=True, separators=(",", ":"))
    address = f"{node['NodeManagerAddress']}:{node['NodeManagerPort']}"
    with suppress(grpc.RpcError), init_grpc_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        node_manager_pb2_grpc.NodeManagerServiceStub(channel).PrestartWorkers(request, timeout=5)
