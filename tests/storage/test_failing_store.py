"""Each request that a run makes to its store fails in turn, for a moment and for good."""

import json
import math
import uuid
from dataclasses import dataclass

import pytest
from support import files, ranks, stores, tiny
from support.cases import slow

from rayft import InputError, TrainingError, storage
from rayft.checkpoint import lease
from rayft.storage import retries

USERS_FILES = {"notes.txt": b"mine", "checkpoints/notes.txt": b"mine too", "model.partial/weights": b"and this"}
FIGURES = ("step", "loss", "grad_norm", "eval_loss", "tokens")
# `make chaos` runs all parts, and `make test` the first.
PARTS = 24


@dataclass
class Ending:
    figures: list
    rejected: bytes
    model: dict
    files: list


@pytest.fixture
def settings(gated_s3, model_dir, tmp_path, monkeypatch):
    # Renewals would change the requests' numbers from run to run. With these, a lease also expires at once.
    monkeypatch.setattr(lease, "RENEW_SECONDS", 3600)
    monkeypatch.setattr(retries, "_FIRST_PAUSE_SECONDS", 0.001)
    dataset = f"s3://bucket/{uuid.uuid4().hex}.jsonl"
    storage.write(dataset, files.jsonl(tiny.numbered(9)) + b"{broken\n")
    settings = {"model": model_dir(), "dataset": dataset, "split_dataset_ratio": 0.2, "global_batch_size": 4}
    return settings | {"max_steps": 2, "save_steps": 1, "save_total_limit": 1, "learning_rate": 1e-2}


def new_folder():
    folder = f"s3://bucket/{uuid.uuid4().hex}"
    for path, content in USERS_FILES.items():
        storage.write(storage.join(folder, path), content)
    return folder


def ending(folder):
    found = files.contents(folder)
    assert USERS_FILES.items() <= found.items()
    assert json.loads(found["run.json"])["result"]
    lines = map(json.loads, found["metrics.jsonl"].splitlines())
    return Ending(
        figures=[[line.get(name) for name in FIGURES] for line in lines],
        rejected=found["rejected.jsonl"],
        model={name: found[f"model/{name}"] for name in ("adapter_model.safetensors", "tokenizer.json")},
        # A run may lack its log, and may leave its lease to expire.
        files=sorted(found.keys() - {"run.log", "lease.json"}),
    )


@pytest.mark.timeout(900)
@pytest.mark.parametrize("for_good", [slow(False), True])
@pytest.mark.parametrize("part", [0, *map(slow, range(1, PARTS))])
def test_the_run_ends_as_an_unbroken_one_or_stops_clearly_and_resumes_to_that(settings, gated_s3, part, for_good):
    folder = new_folder()
    gated_s3.reset()
    ranks.drive(**settings, output_dir=folder)
    requests = int(gated_s3.requests)
    wanted = ending(folder)
    assert wanted.rejected and all(math.isfinite(line[1] or line[3]) for line in wanted.figures)

    for number in range(1 + part, requests + 1, PARTS):
        print(f"request {number} of {requests}")
        folder = new_folder()
        gated_s3.reset()
        if for_good:
            gated_s3.fail(403, first=number)
        else:
            gated_s3.fail(stores.BAD_GATEWAY, first=number, count=1)
        try:
            ranks.drive(**settings, output_dir=folder)
        except (InputError, TrainingError) as error:
            assert for_good, error
            assert "s3://bucket/" in str(error) and "ACCESS_DENIED" in str(error)
            assert "--overwrite_output_dir" not in str(error)
        # How often the log is copied depends on the clock, so a run may end a few requests sooner.
        assert gated_s3.failures or requests - 5 < gated_s3.requests < number
        gated_s3.reset()
        if for_good:
            ranks.drive(**settings, output_dir=folder)
        assert ending(folder) == wanted
