"""A failure leaves no large file on the node, and no password in its message."""

import errno
import tempfile
from types import SimpleNamespace

import pytest
import torch

from rayft import InputError, TrainingError
from rayft.checkpoint import writing
from rayft.checkpoint.format import TrainerState
from rayft.errors import first_line, printable
from rayft.storage import models


def fill_the_disk(_, path):
    path.write_bytes(b"a part")
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_checkpoint_that_cannot_be_staged_is_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(writing, "dist", SimpleNamespace(get_rank=lambda: 0, get_world_size=lambda: 1))
    monkeypatch.setattr(writing, "save_file", fill_the_disk)
    engine = SimpleNamespace(get_state=lambda weight: {"weight": weight})
    writer = writing.CheckpointWriter(engine, torch.nn.Linear(2, 2), {"bias": [2]}, "s3://bucket/run", print)
    with pytest.raises(TrainingError) as failure:
        writer.save(TrainerState())
    assert not list(tmp_path.iterdir())
    assert f"Cannot write {tmp_path}" in str(failure.value)


def test_a_model_file_that_cannot_be_copied_is_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path))
    listing = {"config.json": SimpleNamespace(is_file=True, size=2, mtime_ns=0)}
    monkeypatch.setattr(models, "entries", lambda *_, **__: listing)
    monkeypatch.setattr(models, "download", fill_the_disk)
    with pytest.raises(InputError, match="Make room"):
        models.loadable("s3://bucket/model")
    assert not list(tmp_path.rglob("*.partial"))


def test_the_password_in_a_trackers_address_is_hidden(monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://me:dummy-word@127.0.0.1:9")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with pytest.raises(mlflow.MlflowException) as failure:
        mlflow.MlflowClient("http://me:dummy-word@127.0.0.1:9").get_experiment_by_name("rayft")
    assert "dummy-word" not in first_line(failure.value)
    assert "me:<password in MLFLOW_TRACKING_URI>@127.0.0.1" in first_line(failure.value)
    # An address in the user's text is no secret.
    assert printable("postgres://user:example@host") == "postgres://user:example@host"
