"""Ray's private names: they are in one file, they exist today, and rayft works without them."""

import os
import pkgutil
import re
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import ray
import torch

import rayft
from rayft.cluster import compat
from rayft.cluster.autoscaler import find_autoscaler
from rayft.cluster.hardware import hardware_of
from rayft.cluster.reservation import free_slots

PRIVATE_NAMES = {
    "ray._private.utils": ["get_num_cpus"],
    "ray._private.accelerators": ["get_accelerator_manager_for_resource"],
    "ray._private.state": ["available_resources_per_node", "state.get_draining_nodes"],
    "ray._raylet": ["Config.initialize", "AuthenticationTokenLoader.reset_cache"],
    "ray.autoscaler._private.kuberay.autoscaling_config": ["AutoscalingConfigProducer"],
    "ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator": ["get_or_create_autoscaling_coordinator"],
    "ray.data._internal.stats": ["get_or_create_stats_actor"],
    "ray.data._internal.execution.node_trackers.actor_location": ["get_or_create_actor_location_tracker"],
}


def test_only_compat_names_ray_s_internals():
    package = Path(rayft.__file__).parent
    pattern = re.compile(r"[._]_(private|internal|raylet)|\bray\.core|\b_temp_dir|unittest\.mock|import mock")
    found = [path.relative_to(package) for path in package.rglob("*.py") if pattern.search(path.read_text())]
    assert found == [Path("cluster/compat.py")]


def test_this_ray_has_every_name():
    for module, names in PRIVATE_NAMES.items():
        for name in names:
            assert callable(pkgutil.resolve_name(f"{module}:{name}"))
    assert callable(pkgutil.resolve_name("ray.train.v2._internal.execution.controller:TrainController.abort"))


@pytest.fixture(params=["module", "name"])
def future_ray(request, monkeypatch):
    """A Ray in which each private module is gone, or is there without its names."""
    for module in PRIVATE_NAMES:
        monkeypatch.setitem(sys.modules, module, None if request.param == "module" else ModuleType(module))
    monkeypatch.setattr(compat, "_reported", set())


def test_without_its_names_each_function_does_something_plainer(future_ray, monkeypatch):
    monkeypatch.setattr(ray, "available_resources", lambda: {"CPU": 8, "GPU": 3})
    assert free_slots({"CPU": 1, "GPU": 1}, avoided=()) == 3
    assert compat.draining_nodes() == set()
    assert compat.container_cpus() == os.cpu_count()
    assert compat.kuberay_settings("rayft", "default") is None
    compat.reload_auth_mode()
    compat.forget_auth_token()
    compat.start_bookkeepers()
    compat.start_resource_coordinator()


def test_without_ray_s_detection_torch_counts_the_devices(future_ray, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr("rayft.cluster.hardware.describe_device", lambda *_: ("NVIDIA L4", 22 << 30, True))
    hardware = hardware_of(None, None)
    assert (hardware.accelerator.resource, hardware.count, hardware.label) == ("GPU", 2, None)


def test_a_missing_name_is_logged_once(future_ray):
    with mock.patch.object(compat.logger, "warning") as warning:
        compat.draining_nodes()
        compat.draining_nodes()
    warning.assert_called_once()


def test_a_controller_that_cannot_abort_is_killed():
    with mock.patch.object(ray, "kill") as kill:
        current = mock.Mock()
        compat.abort_controller(current)
        current.abort.remote.assert_called_once()
        kill.assert_not_called()

        future = SimpleNamespace()
        compat.abort_controller(future)
        kill.assert_called_once_with(future)


def test_without_the_head_s_mark_the_autoscaler_is_trusted(monkeypatch):
    monkeypatch.setattr(ray, "nodes", lambda: [{"NodeID": "a", "Alive": True, "Resources": {"CPU": 4}}])
    assert find_autoscaler().opaque
