"""What is there only for speed must change nothing."""

import json
import os
import pickle
import random
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ray._private.workers import setup_worker as rays_setup_worker
from support import clusters, plain, ranks, tiny
from transformers import AutoTokenizer

from rayft import Config, InputError
from rayft.data import startup
from rayft.data.chat import Marked
from rayft.data.encoder import Encoder
from rayft.data.examples import Example, MicroBatch
from rayft.data.feed import FeedOrder, Tokenizers, _parcels
from rayft.data.placement import PoolSize
from rayft.data.quick import QuickTokenizer
from rayft.data.shares import Dealer
from rayft.data.steps import Course
from rayft.launch import setup_worker
from rayft.model.loading import load_model
from rayft.model.lora import fuse_adapters
from rayft.model.loss import LossModel, Route

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARTS = [
    *" \n\t'.1a",
    " ",
    "  ",
    "'s",
    "the",
    "word",
    "<|im_end|>",
    "é",
    "e\u0301",
    "\u00a0",
    "夏天",
    "🙂",
    "123",
    "\x1d",
]


@pytest.fixture
def opened(tmp_path, monkeypatch):
    monkeypatch.setattr(startup, "_MANY_TOKENS", 0)
    return lambda model, rows: ranks.prepare(model=model, dataset=tiny.write_jsonl(tmp_path / "rows.jsonl", rows))


def content(encode, windows):
    rows = [row for window in encode(windows) for row in window.rows]
    return [(row.reject, [part.tolist() for example in row.examples for part in example]) for row in rows]


@pytest.mark.parametrize("model", [SMOL, "distilbert/distilgpt2"])
def test_the_quick_tokenizer_makes_the_same_ids_and_labels(opened, model):
    rng = random.Random(0)

    def text():
        return "".join(rng.choices(PARTS, k=rng.randint(1, 14)))

    _, data = opened(model, [{"question": text(), "answer": text()} if n % 5 else {"text": text()} for n in range(600)])
    assert data.vocabulary.quick
    quick, plain = (Encoder(replace(data.vocabulary, quick=quick), data.rules) for quick in (True, False))
    assert content(quick.map, data.train.windows(0)) == content(plain.map, data.train.windows(0))
    # Spans that begin and end anywhere, as after a cut.
    texts = [Marked(text(), [(start := rng.randint(-3, 9), start + rng.randint(4, 9))]) for _ in range(600)]
    assert sum(bool(quick._quick.label(marked)) for marked in texts) > 300
    for got, wanted in zip(quick._examples(texts), plain._examples(texts), strict=True):
        assert got.learned.tolist() == wanted.learned.tolist()


def test_a_text_that_its_ids_do_not_spell_is_left_to_the_usual_tokenizer():
    quick = QuickTokenizer(AutoTokenizer.from_pretrained(SMOL).backend_tokenizer)
    assert quick.label(Marked("a b", [])) and not quick.label(Marked("a\x1db", []))


def test_a_quick_tokenizer_that_differs_on_the_sample_is_not_used(opened, monkeypatch):
    label = QuickTokenizer.label
    monkeypatch.setattr(QuickTokenizer, "label", lambda *given: Example((e := label(*given)).ids, ~e.learned))
    assert not opened(SMOL, tiny.UNEQUAL)[1].vocabulary.quick


@pytest.mark.parametrize(("rows", "pools"), [(3, 0), (300, 1)])
def test_the_pool_takes_over_after_the_first_window_if_there_is_another(opened, model_dir, monkeypatch, rows, pools):
    config, data = opened(model_dir(), [row | {"unused": "x" * 9000} for row in tiny.numbered(rows)])
    encoder, started = Encoder(data.vocabulary, data.rules), []
    monkeypatch.setattr(Tokenizers, "_start_pool", lambda _: started.append(1) or encoder.map)
    tokenizers = Tokenizers(FeedOrder(config, data.train, None, data.vocabulary, data.rules, PoolSize(1, 1)))
    windows = [window for epoch in (0, 1) for window in data.train.windows(epoch)]
    for _ in range(2):
        assert content(tokenizers.map, windows) == content(encoder.map, windows)
    assert len(started) == pools


@pytest.mark.parametrize(("max_steps", "pools"), [(3, 0), (30, 1)])
def test_a_run_that_ends_within_the_first_window_gets_no_pool(model_dir, tmp_path, monkeypatch, max_steps, pools):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", [row | {"unused": "x" * 9000} for row in tiny.numbered(300)])
    config, data = ranks.prepare(model=model_dir(), dataset=dataset, max_steps=max_steps, global_batch_size=8)
    encoder, started = Encoder(data.vocabulary, data.rules), []
    monkeypatch.setattr(Tokenizers, "_start_pool", lambda _: started.append(1) or encoder.map)
    tokenizers = Tokenizers(FeedOrder(config, data.train, None, data.vocabulary, data.rules, PoolSize(1, 1)))
    assert len(list(Course(config, data.train, None, tokenizers.map))) == max_steps
    assert len(started) == pools


@pytest.mark.parametrize("strategy", ["ddp", "zero3", "fsdp"])
@pytest.mark.parametrize("train_type", ["lora", "full"])
def test_products_through_onednn_match_the_plain_loop(model_dir, tmp_path, monkeypatch, strategy, train_type):
    def through_onednn(shares):
        for share in shares:
            with torch.profiler.profile() as profile:
                yield share
            assert "aten::mkldnn_linear_backward_input" in {event.name for event in profile.events()}

    monkeypatch.setattr("rayft.model.cpu_products.onednn_is_faster", lambda: True)
    model = model_dir("qwen2", hidden_size=128, intermediate_size=192, head_dim=32, initializer_range=0.05)
    settings = {"shuffle": False, "lr_scheduler_type": "constant", "learning_rate": 1e-3, "global_batch_size": 6}
    settings |= {"dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.UNEQUAL), "num_workers": 2}
    metrics = ranks.train(
        through_onednn, model=model, output_dir=tmp_path, strategy=strategy, train_type=train_type, **settings
    )
    plain.assert_same_steps(metrics, plain.train(model, tiny.UNEQUAL, train_type, 6, [1e-3] * 2)[0])
    assert json.loads((tmp_path / "plan.json").read_text())["onednn"]


def test_adapters_of_one_input_share_a_product(model_dir):
    lm = load_model(Config(model=model_dir()), Route(), [])
    batch = MicroBatch.join([Example(np.arange(20), np.arange(20) > 0)])

    def products():
        with torch.profiler.profile(record_shapes=True) as profile:
            LossModel(lm, Route(), torch.device("cpu"))(batch)
        shapes = [event.input_shapes[1] for event in profile.events() if event.name == "aten::linear"]
        return sorted(rows for rows, columns in shapes if rows in (8, 16, 24) and columns in (32, 46))

    # Among them are the keys' and the values' own products, with 16 rows.
    assert products() == [8] * 14 + [16] * 4
    fuse_adapters(lm)
    assert products() == [8] * 4 + [16] * 6 + [24] * 2


def test_the_gpu_benchmark_runs_on_the_pretend_device_without_ray(tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError")
    script = Path(__file__).parent.parent / "benchmarks/gpu.py"
    done = clusters.run(
        [sys.executable, script, "--tiny"],
        os.environ | {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "loss within" in done.stdout and "rayft / stock" in done.stdout
    for text in ("% of FLOPs", "large products", "adapter products", "  attention", "cross-entropy", "elementwise"):
        assert done.stdout.count(text) == 2, text


def test_a_step_lasts_longer_than_any_rank_waited_for_it(model_dir, tmp_path):
    def late(shares):
        if dist.get_rank():
            time.sleep(1)
        yield from shares

    def wrap(shares):
        if not dist.get_rank():
            time.sleep(2)  # Before its clock starts.
        return late(shares)

    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.UNEQUAL)
    [step] = ranks.train(wrap, model=model_dir(), dataset=dataset, output_dir=tmp_path / "out", num_workers=2)
    assert step["step_seconds"] > step["data_wait_seconds"] > 0.99


def test_steps_travel_together_and_those_before_an_error_arrive(model_dir, tmp_path):
    steps = ranks.steps(
        model=model_dir(), dataset=tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.numbered(40)), global_batch_size=2
    )

    def deals():
        yield from map(Dealer(2, 100).deal, steps)
        raise InputError("late")

    parcels = _parcels(deals())
    got = [[share.batch.after.step for share in pickle.loads(next(parcels)[1])] for _ in range(2)]
    assert got == [list(range(1, 17)), list(range(17, 21))]
    with pytest.raises(InputError, match="late"):
        next(parcels)


@pytest.mark.parametrize("rows", [[*tiny.UNEQUAL, "{broken", {"text": "word " * 999}], ["{broken"]])
def test_a_window_comes_through_its_pickle_whole(model_dir, tmp_path, rows):
    _, data = ranks.prepare(model=model_dir(), dataset=tiny.write_jsonl(tmp_path / "rows.jsonl", rows), max_length=64)
    [window] = Encoder(data.vocabulary, data.rules).map(data.train.windows(0))
    back = pickle.loads(pickle.dumps(window))
    assert content(iter, [back]) == content(iter, [window]) and back.span == window.span
    assert [replace(row, examples=()) for row in back.rows] == [replace(row, examples=()) for row in window.rows]


def test_only_plain_variables_are_set_without_rays_own_script():
    def launched(**context):
        given = json.dumps({"command_prefix": [], "env_vars": {"A": "b c"}, "py_executable": sys.executable} | context)
        return setup_worker.launch(["work.py", f"--serialized-runtime-env-context={given}", "--language=PYTHON", "--x"])

    assert launched() == ([sys.executable, "work.py", "--x"], {"A": "b c"})
    for more in ({"command_prefix": ["cd", "x", "&&"]}, {"env_vars": {"A": "${B}"}}, {"py_executable": "other"}):
        (_, script, *words), variables = launched(**more)
        assert Path(script).samefile(rays_setup_worker.__file__) and len(words) == 4 and not variables


@pytest.mark.parametrize(("module", "spared"), [("controller", "torch"), ("mailbox", "numpy")])
def test_the_helper_processes_import_little(module, spared):
    code = f"import sys, rayft.launch.{module}; sys.exit({spared!r} in sys.modules)"
    assert clusters.run([sys.executable, "-c", code], os.environ).returncode == 0
