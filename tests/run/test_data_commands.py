"""`inspect`, `prepare`, and what a run does about bad data."""

import json
import os
import pickle
import re
import shutil
import sys
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
from peft import PeftModel
from support import clusters, files, plain, ranks, tiny
from support.templates import as_lists, contents
from transformers import AutoTokenizer, GenerationConfig

from rayft import InputError, storage
from rayft.data.sources import open_source
from rayft.data.startup import Data
from rayft.data.tokenization import Encoder

ROWS = [*tiny.UNEQUAL[:3], "", "{broken", *tiny.UNEQUAL[3:], {"question": "[red]q\x1b[2J", "answer": ""}]


@pytest.fixture
def settings(model_dir, tmp_path):
    return {"model": model_dir(), "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)}


def test_inspect_counts_and_dumps_without_weights(command, settings, tmp_path):
    model = shutil.copytree(settings["model"], tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    report = json.loads(command("inspect", "--json", **settings | {"model": model}, dump=tmp_path / "dump.jsonl"))
    wanted = [plain.encode(AutoTokenizer.from_pretrained(model), row) for row in tiny.UNEQUAL]
    assert (report["rows"], report["kept"], report["rejected"]) == (14, 12, {"broken JSON": 1, "no answer": 1})
    assert report["tokens"] == sum(ids.numel() for ids, _ in wanted)
    assert report["label_tokens"] == sum((labels != -100).sum() for _, labels in wanted)
    assert tiny.read_jsonl(tmp_path / "dump.jsonl") == [
        {"source": settings["dataset"], "line": line, "input_ids": ids[0].tolist(), "labels": labels[0].tolist()}
        for line, (ids, labels) in zip([1, 2, 3, *range(6, 15)], wanted, strict=True)
    ]
    assert "part of the data" in command("inspect", **settings, dump=settings["dataset"], status=2)


def test_inspect_shows_what_is_learned_and_keeps_text_as_text(command, settings, tmp_path):
    tiny.write_jsonl(tmp_path / "rows.jsonl", [{"question": "[red]q\x1b[2J", "answer": "a"}, *ROWS])
    text = command("inspect", **settings, max_length=100, split_dataset_ratio=0.01)
    assert "[red]q\\x1b[2J<|im_end|>\n<|im_start|>assistant\n[[a<|im_end|>]]" in text
    assert "15 read, 9 kept, 6 rejected" in text
    assert "rows.jsonl, line 6: broken JSON" in text
    assert "Training would stop" in text


@pytest.mark.parametrize(
    ("rows", "more", "message"),
    [
        ([{"dialogue": "q", "summary": "a"}], {}, "dialogue, summary; name them with --columns"),
        (tiny.UNEQUAL, {"max_length": 8, "truncation_strategy": "right"}, "12 too long"),
        ([*tiny.UNEQUAL, *["{"] * 4], {}, "raise --max_rejected_ratio (now 0.2)"),
        (ROWS, {"strict": True}, "line 5: broken JSON"),
        ([""], {}, "has no rows"),
        (ROWS, {"columns": '{"a": "promt"}'}, "Choose from: messages, contents, prompt"),
        (ROWS, {"chat_template": "absent.jinja"}, "must be a Jinja file"),
    ],
)
def test_bad_data_stops_a_run_before_it_asks_for_workers(command, settings, tmp_path, rows, more, message):
    tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    nowhere = {"address": f"127.0.0.1:{clusters.free_port()}", "output_dir": tmp_path / "out"}
    assert message in command("train", **settings | more | nowhere, status=2)
    assert not (tmp_path / "out").exists()


def test_a_small_bad_data_set_does_not_hide_behind_a_large_one(command, settings, tmp_path):
    small = tiny.write_jsonl(tmp_path / "small.jsonl", [{"foo": "bar"}])
    assert "small.jsonl" in command("train", **settings | {"dataset": [settings["dataset"], small]}, status=2)


@pytest.mark.parametrize(("longest", "max_length"), [(10, 2048), (2100, 4096), (5000, 4096)])
def test_the_default_max_length_covers_the_sample_within_the_context(settings, tmp_path, longest, max_length):
    tiny.write_jsonl(tmp_path / "rows.jsonl", [*tiny.pairs([(5, 5), (5, longest)]), {"text": "x" * 9000}])
    assert ranks.prepare(**settings)[0].max_length == max_length


@pytest.mark.parametrize(("family", "used"), [("llama", 120_000), ("gpt2", 4096)])
def test_a_max_length_beyond_the_context_gets_a_warning(settings, model_dir, family, used):
    config, data = ranks.prepare(**settings | {"model": model_dir(family)}, max_length=120_000)
    assert config.max_length == used
    assert "beyond the model's context" in data.warnings[0]


def test_a_repeated_row_is_never_on_both_sides_of_the_split(settings, tmp_path):
    path = files.write(tmp_path / "rows.parquet", files.parquet(tiny.numbered(100)))
    steps = ranks.steps(**settings | {"dataset": f"{path}#250"}, split_dataset_ratio=0.2)
    trained = set()
    held = set()
    for step in steps:
        side = held if step.info.validation else trained
        side.update(example.sequences[0].input_ids.tobytes() for example in step.examples)
    assert (len(trained & held), len(trained | held)) == (0, 100)
    assert len(held) == pytest.approx(20, abs=2)


@pytest.mark.parametrize("packing", [False, True])
def test_prepared_data_gives_the_raw_data_s_steps(command, settings, tmp_path, packing):
    tiny.write_jsonl(tmp_path / "rows.jsonl", [*tiny.numbered(900, padding=30), "{broken", {"text": "x" * 300}])
    folder = tmp_path / "prepared"
    data = {"max_length": 128, "split_dataset_ratio": 0.1}
    assert "1 rejected" in command("prepare", **settings, **data, output_dir=folder)
    assert tiny.read_jsonl(folder / "rejected.jsonl")[0]["line"] == 901
    columns = ["input_ids", "labels", "token_weights", "source", "line", "content_hash"]
    assert pq.read_table(folder / "train").column_names == columns
    raw, prepared = (
        [as_lists(step.examples) for step in ranks.steps(**settings | more, shuffle=False, packing=packing)]
        for more in (data, {"dataset": folder, "val_dataset": folder})
    )
    assert prepared == raw
    assert "--overwrite_output_dir" in command("prepare", **settings, output_dir=folder, status=2)


def test_prepared_data_refuses_another_template_or_tokenizer_and_a_broken_off_run(command, settings, tmp_path):
    folder = tmp_path / "prepared"
    command("prepare", **settings, output_dir=folder)
    settings |= {"dataset": folder / "train/*.parquet"}
    (tmp_path / "other.jinja").write_text(tiny.CHATML + " ")
    assert "another chat template" in command("inspect", **settings, chat_template=tmp_path / "other.jinja", status=2)
    other = tiny.tokenizer()
    other.add_tokens("new")
    model = shutil.copytree(settings["model"], tmp_path / "model")
    other.save_pretrained(model)
    assert "another tokenizer" in command("inspect", **settings | {"model": model}, status=2)
    (folder / "prepared.json").write_text((folder / "prepared.json").read_text().replace("true", "false"))
    assert "did not finish" in command("inspect", **settings | {"dataset": folder}, status=2)


def test_a_run_that_meets_bad_rows_late_keeps_its_work_and_can_resume(settings, tmp_path, monkeypatch):
    # In a file this small the sample would find them at start-up.
    monkeypatch.setattr(Data, "check", lambda data, config: None)
    tiny.write_jsonl(tmp_path / "rows.jsonl", [*tiny.numbered(90), *["{"] * 1000, *tiny.numbered(10)])
    settings |= {"shuffle": False, "num_workers": 2, "strategy": "zero2"}
    with pytest.raises(InputError, match="1,000 broken JSON"):
        ranks.train(**settings, output_dir=tmp_path)
    before = tiny.read_jsonl(tmp_path / "metrics.jsonl")
    metrics = ranks.train(**settings, output_dir=tmp_path, max_rejected_ratio=0.95)
    assert metrics[:2] == before
    plain.assert_same_steps(metrics, ranks.train(**settings, output_dir=tmp_path / "whole", max_rejected_ratio=1))
    assert [row["line"] for row in tiny.read_jsonl(tmp_path / "rejected.jsonl")] == list(range(91, 1091))


@pytest.mark.parametrize(
    ("tied", "strategy"),
    [
        (False, "ddp"),
        (True, "fsdp"),
        pytest.param(True, "ddp", marks=pytest.mark.chaos),
        pytest.param(True, "zero3", marks=pytest.mark.chaos),
    ],
)
def test_an_end_token_that_the_base_model_never_learned_is_noticed_and_can_be_trained(tmp_path, tied, strategy):
    folder = tiny.save_model(tmp_path / "base", "llama", tie_word_embeddings=tied)
    base = plain.load(folder)
    for layer in (base.get_input_embeddings(), base.get_output_embeddings()):
        layer.weight.data[256:] = layer.weight.data[256].clone()
    base.save_pretrained(folder)
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"question": q, "answer": q * 2} for q in "abcd"])
    settings = {"model": folder, "dataset": dataset, "learning_rate": 1e-2}
    notices = []
    ranks.train(**settings, output_dir=tmp_path / "first", notices=notices)
    assert "Add --train_special_tokens" in notices.pop()
    assert "does not stop at <|im_end|>" in notices.pop()

    settings |= {"strategy": strategy, "num_workers": 2, "max_steps": 40, "output_dir": tmp_path}
    ranks.train(**settings, train_special_tokens=True, notices=notices)
    assert len(notices) == 1
    tokenizer = tiny.tokenizer()
    model = PeftModel.from_pretrained(plain.load(folder), tmp_path / "model")
    ids, labels = plain.encode(tokenizer, {"question": "c", "answer": "cc"})
    prompt = ids[:, : int((labels != -100).int().argmax())]
    generation = GenerationConfig.from_pretrained(tmp_path / "model")
    answer = model.generate(input_ids=prompt, generation_config=generation, max_new_tokens=9)[0, prompt.shape[1] :]
    assert tokenizer.decode(answer) == "cc<|im_end|>"


@pytest.mark.ray
@pytest.mark.chaos
def test_prepare_through_the_pool_from_s3_to_s3(head, s3, settings, tmp_path):
    rows = [row | {"unused": "x" * 9000} for row in tiny.numbered(300)]
    storage.write("s3://bucket/raw/rows.jsonl", files.jsonl(rows))
    there = {"dataset": "s3://bucket/raw", "output_dir": "s3://bucket/prepared", "dataset_num_proc": 2}
    done = clusters.rayft("prepare", environment=head | s3, **settings | there)
    assert done.returncode == 0, done.stderr
    tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    raw, prepared = (ranks.steps(**settings | more, shuffle=False) for more in ({}, {"dataset": there["output_dir"]}))
    assert [as_lists(step.examples) for step in prepared] == [as_lists(step.examples) for step in raw]


POOL = """
import pickle, sys
from pathlib import Path
import ray
from rayft.data.placement import PoolSize
from rayft.data.pool import TokenizerPool
from rayft.errors import InputError

folder = Path(sys.argv[1])
tokenizer_spec, rules, windows, unreadable = pickle.loads((folder / "in.pickle").read_bytes())
ray.init()
pool = TokenizerPool(tokenizer_spec, rules, PoolSize(2, 2))
encoded = list(pool.map(windows))
try:
    error = list(pool.map([unreadable]))
except InputError as raised:
    error = str(raised)
pool.close()
(folder / "out.pickle").write_bytes(pickle.dumps((encoded, error, pool.stats())))
"""


@pytest.mark.ray
def test_the_pool_returns_whole_windows_and_ray_counts_their_rows(head, settings, tmp_path):
    # Each character is a token, so the rows of the first window fill more than one block.
    tiny.write_jsonl(tmp_path / "rows.jsonl", [*tiny.numbered(1200, padding=1000), "{broken"])
    _, data = ranks.prepare(**settings)
    windows = list(data.train.windows(0))
    windows.insert(1, replace(windows[0], chunks=[]))
    gone = files.write(tmp_path / "gone.jsonl", files.jsonl(tiny.numbered(3000)))
    unreadable = replace(windows[0], chunks=[piece.chunk for piece in open_source(str(gone), 0).pieces(None)])
    os.remove(gone)
    (tmp_path / "in.pickle").write_bytes(pickle.dumps((data.tokenizer_spec, data.rules, windows, unreadable)))

    done = clusters.run([sys.executable, "-c", POOL, tmp_path], head)
    assert done.returncode == 0, done.stderr
    encoded, error, stats = pickle.loads((tmp_path / "out.pickle").read_bytes())
    assert [window.span for window in encoded] == [window.span for window in windows]
    assert contents(encoded) == contents(Encoder(data.tokenizer_spec, data.rules).map(windows))
    assert "gone.jsonl" in error
    assert "That was on the node" in error
    # The empty window, the unreadable one and the pool's own first one each send a placeholder.
    rows_by_operator = re.findall(r"Output num rows per block: .* (\d+) total", stats)
    assert rows_by_operator[-1] == str(1201 + 3), stats


@pytest.mark.ray
@pytest.mark.chaos
def test_a_caller_s_dataset(head, model_dir, tmp_path):
    settings = {"model": model_dir(), "output_dir": str(tmp_path), "global_batch_size": 5, "shuffle": False}
    settings |= {"lr_scheduler_type": "constant", "learning_rate": 1e-3, "num_train_epochs": 2}
    code = f"""if True:
        import ray, rayft
        rows = {tiny.UNEQUAL}
        dataset = ray.data.range(12, override_num_blocks=4).map(lambda row: rows[row["id"]])
        print(rayft.train(rayft.Config(**{settings}), dataset).steps, dataset.context.execution_options.preserve_order)
    """
    # As in most programs, Ray Data connects by itself.
    done = clusters.run([sys.executable, "-c", code], head | {"RAY_ENABLE_AUTO_CONNECT": "1"})
    assert done.returncode == 0, done.stderr
    assert "A Dataset is read in order" in done.stdout
    assert done.stdout.endswith("6 False\n")
    wanted, _ = plain.train(model_dir(), tiny.UNEQUAL, "lora", 5, [1e-3] * 6)
    plain.assert_same_steps(tiny.read_jsonl(tmp_path / "metrics.jsonl"), wanted)
