"""NEFTune."""

import zlib
from itertools import count

import pytest
import torch
from support import plain, ranks, tiny
from support.cases import STRATEGIES, TRAIN_TYPES, every
from support.resuming import IN_ORDER, next_of, train_in_two_parts
from transformers import AutoTokenizer

from rayft.data.shuffle import derive_seed

ALPHA = 5


@pytest.fixture
def settings(model_dir, tmp_path):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.UNEQUAL[:10])
    more = {"model": model_dir(), "dataset": dataset, "output_dir": tmp_path, "max_steps": 4}
    return IN_ORDER | more | {"neftune_noise_alpha": ALPHA}


def noisy_steps(folder, train_type, monkeypatch):
    """The paper's formula for one example at a time. Only the seed is rayft's."""
    examples = count()

    def add_noise(module, inputs, output):
        step = next(examples) // 5 + 1
        seed = derive_seed(42, "noise", step, zlib.crc32(inputs[0].int().numpy().tobytes()))
        noise = 2 * torch.rand(output.shape, generator=torch.Generator().manual_seed(seed)) - 1
        return output + noise * ALPHA / (output.shape[1] * output.shape[2]) ** 0.5

    model = plain.load(folder)
    model.get_input_embeddings().register_forward_hook(add_noise)
    with monkeypatch.context() as patch:
        patch.setattr(plain, "load", lambda _: model)
        return plain.train(folder, tiny.UNEQUAL[:10], train_type, 5, [1e-3] * 4)[0]


@every(strategy=STRATEGIES, train_type=TRAIN_TYPES, quick=["zero2", "fsdp"])
def test_the_noise_is_the_same_on_every_layout(settings, strategy, train_type, monkeypatch):
    metrics = train_in_two_parts(strategy, next_of(strategy, STRATEGIES), **settings, train_type=train_type)
    plain.assert_same_steps(metrics, noisy_steps(settings["model"], train_type, monkeypatch))


def test_sequence_parallelism_splits_it_and_evaluation_has_none(settings, tmp_path, monkeypatch):
    metrics = ranks.train(**settings, num_workers=2, sequence_parallel_size=2, val_dataset=settings["dataset"])
    plain.assert_same_steps(metrics, noisy_steps(settings["model"], "lora", monkeypatch))
    trained = plain.load_result(settings["model"], tmp_path / "model")
    loss = sum(plain.losses(trained, AutoTokenizer.from_pretrained(settings["model"]), tiny.UNEQUAL[:10])).item()
    assert metrics[-1]["eval_loss"] == pytest.approx(loss, rel=1e-5)
