"""Data sets on a local server that speaks the hub's protocol, and their splits beside those of `datasets`."""

import json
import random
import re

import datasets
import pytest
import yaml
from huggingface_hub import constants, hf_hub_download
from support import files, ranks, servers, stores, vlms
from support.image_rows import content_of

from rayft import InputError
from rayft.data.images.files import ImageReader, ImageRules, read_again
from rayft.data.rows import BadRow
from rayft.data.sources import open_source
from rayft.data.sources.hub_splits import paths_by_split
from rayft.events import Command
from rayft.storage import hub_files

FOLDERS = ["", "", "data/", "raw/", "train/", "test/", "my_dev/", "val-1/", "pretraining/", ".cache/", "__x/"]
STEMS = ["train", "test", "dev", "rows", "train_like", "my.eval", "Train", "contest", "2valid", "config"]
SHARDS = [f"data/{split}-00000-of-00001" for split in ("train", "train_sft", "train_gen", "test")]
KNOWN_LAYOUTS = [
    ["train.jsonl", "train.csv"],
    ["data/train-00000-of-00001.parquet", "raw/train.jsonl"],
    ["data/train_sft-00000-of-00001.parquet", "data/train_gen-00000-of-00001.parquet"],
    ["train/a.jsonl", "test/train_like.jsonl"],
    ["rows.jsonl", "requirements.txt", "config.json"],
]


def random_layout(seed):
    rng = random.Random(seed)
    stems = [rng.choice(FOLDERS) + rng.choice(STEMS) for _ in range(rng.randrange(1, 6))]
    stems += rng.sample(SHARDS, rng.choice([0, 0, 0, 2]))
    usual = rng.choice([".jsonl", ".parquet", ".csv", ".jsonl.gz"])
    return sorted({stem + rng.choice([usual] * 6 + [".json", ".txt"]) for stem in stems})


def splits_in_datasets(folder, paths, card=None):
    for path in paths:
        files.write(folder / path, b"x")
    if card:
        (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': card})}---\n")
    builder = datasets.load_dataset_builder(str(folder), cache_dir=str(folder / ".builder"))
    found = builder.config.data_files.items()
    return {str(split): sorted({path.removeprefix(f"{folder}/") for path in own}) for split, own in found}


def test_files_are_resolved_as_datasets_resolves_them(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    compared = 0
    for number, paths in enumerate(KNOWN_LAYOUTS + [random_layout(seed) for seed in range(60)]):
        try:
            expected = splits_in_datasets(tmp_path / f"set{number}", paths)
        except (ValueError, FileNotFoundError):
            continue  # It takes no splits of different formats.
        assert paths_by_split("org/set", None, None, sorted(paths), version=2)[0] == expected, paths
        compared += 1
    assert compared > 45


@pytest.mark.parametrize(
    "subset",
    [
        {"data_dir": "raw"},
        {"data_files": "**/*.jsonl"},
        {"data_files": [{"split": "sft", "path": ["raw/t*", "raw/.h/*"]}, {"split": "b", "path": "*/d*"}]},
    ],
)
def test_a_cards_subset_is_resolved_as_datasets_resolves_it(tmp_path, monkeypatch, subset):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    paths = ["a.jsonl", "raw/.h/x.jsonl", "raw/dev.jsonl", "raw/train.jsonl"]
    card = [{"config_name": "default"} | subset]
    splits, _ = paths_by_split("org/set", None, card, paths, version=2)
    assert {split: sorted(own) for split, own in splits.items()} == splits_in_datasets(tmp_path, paths, card)


def rows_of(name, count=4, padding=0):
    return [{"question": f"{name}{number}", "answer": "a", "pad": "x" * padding} for number in range(count)]


LARGE = rows_of("large", 20_000, padding=900)
PNG = content_of(vlms.picture(0))
REPOS = {
    "org/pictures": ({}, {"train.jsonl": files.jsonl([{"image": "images/0.png"}]), "images/0.png": PNG}),
    "org/set": (None, {"train.jsonl": files.jsonl(rows_of("first")), "more/x.csv": files.delimited(rows_of("csv"))}),
    "org/set@v2": (None, {"train.jsonl": files.jsonl(rows_of("second", 5))}),
    "org/lines": (None, {"train.jsonl": files.jsonl(LARGE)}),
    "org/table": (
        None,
        {"train.parquet": files.parquet(LARGE, row_group_size=100, use_dictionary=False, compression=None)},
    ),
    "org/exam": (None, {"test.jsonl": files.jsonl(rows_of("exam"))}),
    "org/gated": (None, {"train.jsonl": files.jsonl(rows_of("gated"))}),
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The hub's client reads these as it is imported, so the environment would come too late."""
    with servers.hub(REPOS, log=tmp_path / "served", state=tmp_path / "main") as own, stores.gate(own) as gate:
        host = gate.host
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, f"http://{host}")
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", f"http://{host}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "dummy")
        hub_files._address.cache_clear()
        yield gate


def questions(entry):
    return [row["question"] for row in files.rows(entry)]


@pytest.mark.parametrize("repo", ["org/lines", "org/table"])
def test_a_large_set_is_read_by_range_and_never_downloaded(hub, tmp_path, repo):
    sampled = open_source(f"{repo}#10", 0)
    assert len({str(record.value) for piece in sampled.pieces(0) for record in piece.chunk.read()}) == 10
    assert sum(map(int, (tmp_path / "served").read_text().split())) < 0.2 * len(files.jsonl(LARGE))
    piece = list(open_source(repo, 0).pieces(None))[-1]
    last = piece.chunk.read()[-1].value
    assert (json.loads(last) if isinstance(last, bytes) else last) == LARGE[-1]
    assert not (tmp_path / "cache").exists()


def test_each_request_to_the_hub_may_fail_once(hub):
    def first_row():
        hub_files._address.cache_clear()
        return next(open_source("org/lines", 0).pieces(None)).chunk.read()[0].value

    wanted = first_row()
    requests = int(hub.requests)
    for first in range(1, requests + 1):
        hub.fail(503, first=first, count=1)
        assert first_row() == wanted
    assert hub.failures == requests > 2


def test_an_epoch_fetches_a_table_about_once(hub, tmp_path):
    assert len(files.rows("org/table", shuffle=True)) == len(LARGE)
    assert sum(map(int, (tmp_path / "served").read_text().split())) < 1.2 * len(REPOS["org/table"][1]["train.parquet"])


def test_a_file_a_folder_and_a_revision_can_be_named(hub, tmp_path, monkeypatch):
    assert questions("hf://datasets/org/set/more/x.csv")[0] == questions("hf://datasets/org/set/more")[0] == "csv0"
    assert questions("hf://datasets/org/set@v2/*.jsonl")[0] == "second0"
    (tmp_path / "org").mkdir()
    monkeypatch.chdir(tmp_path)
    assert questions("org/set")[0] == "first0"
    assert "read from the Hugging Face hub" in " ".join(open_source("org/set", 0).notes)


@pytest.mark.parametrize(
    ("entry", "advice"),
    [
        ("org/gated", "is gated. Accept its terms"),
        ("org/absent", "neither a path nor a dataset"),
        ("hf://datasets/org/set@v9/train.jsonl", "has no revision v9"),
        ("hf://datasets/org/set/absent.jsonl", "has files such as: more/x.csv"),
    ],
)
def test_each_failure_has_its_own_advice(hub, entry, advice):
    with pytest.raises(InputError, match=advice):
        files.rows(entry)


def test_offline_what_is_cached_is_read_and_the_rest_is_named(hub, monkeypatch):
    expected = questions("org/set")
    questions("org/table#1")
    hf_hub_download("org/exam", "test.jsonl", repo_type="dataset")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert questions("org/set") == expected
    assert questions("org/exam@test")[0] == "exam0"
    for repo in ("org/table", "org/lines"):
        with pytest.raises(InputError, match=f"HF_HUB_OFFLINE is set.*hf download {repo}"):
            files.rows(repo)


def test_a_run_keeps_its_commit_when_the_set_changes_upstream(hub, model_dir, tmp_path):
    settings = {"model": model_dir(), "dataset": "org/set", "global_batch_size": 1, "output_dir": tmp_path / "run"}
    assert len(ranks.train(**settings, commands=lambda: Command.STOP)) == 1
    (tmp_path / "main").write_text("v2")
    assert questions("org/set")[0] == "second0"
    assert len(ranks.train(**settings)) == 4
    [pinned] = yaml.safe_load((tmp_path / "run/config.yaml").read_text())["dataset_revision"]
    assert re.fullmatch("org/set=[0-9a-f]{40}", pinned)
    assert len(ranks.steps(model=model_dir(), dataset="org/set", dataset_revision=pinned)[0].examples) == 4
    with pytest.raises(InputError, match="differs from this one"):
        ranks.train(**settings, dataset_revision="v2")


def test_a_set_without_a_train_split_can_be_evaluated(hub, model_dir):
    assert ranks.evaluate(model=model_dir(), dataset="org/exam")["rows"] == 4
    assert ranks.evaluate(model=model_dir(), val_dataset="org/exam")["rows"] == 4


def test_an_image_is_found_beside_its_data_file(hub):
    source = open_source("org/pictures", 0)
    reader = ImageReader(ImageRules(working_dir="/"))
    assert read_again(reader.open("images/0.png", source.files[0].name)) == PNG
    with pytest.raises(BadRow, match="missing image"):
        reader.open("images/1.png", source.files[0].name)
