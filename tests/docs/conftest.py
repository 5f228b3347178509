import shutil
from contextlib import nullcontext

import pytest
from support.ranks import ForkedRanks

from docs import workspace


@pytest.fixture(scope="package", autouse=True)
def one_offline_machine():
    """The real driver runs on forked ranks. Nothing starts or joins a Ray, or asks the hub."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rayft.run.backend.connect", nullcontext)
        patch.setattr("rayft.run.backend.RayBackend", lambda _cluster: ForkedRanks())
        patch.setenv("RAY_ADDRESS", "local")
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        yield


@pytest.fixture(scope="package")
def inputs(tmp_path_factory):
    """The files that the manual's commands name. Tests must not write here."""
    folder = tmp_path_factory.mktemp("inputs")
    workspace.fill(folder)
    return folder


@pytest.fixture
def folder(inputs, tmp_path, monkeypatch):
    """A copy of those files, which is the working directory."""
    shutil.copytree(inputs, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path
