"""Cases for the names of data sets, and for the dataset cards that say which files a name means."""

from collections import Counter
from itertools import islice
from pathlib import Path

from fuzz.mutations import is_local, mutate_bytes, mutate_value
from fuzz.runner import ACCEPTED, COMPARED, REFUSED
from support import files

from rayft.data.sources import anchored, open_source
from rayft.data.sources.base import DATA_VERSION
from rayft.data.sources.hub_splits import paths_by_split

_ROWS = [{"question": f"q{number}", "answer": "a"} for number in range(30)]
_FILES = ["rows.jsonl", "rows.csv", "rows.parquet", "rows.jsonl.gz", "stream.arrow"]
_TOKENS = [
    text.encode() for text in ("#", "[", "]", ":", "%", "-", "0", "9", "*", "**", "?", "/", "@", "\0", "\n", "٣")
]
_TOKENS += [b"\xff", b"[!", b"[z-a]", b"\\", b"#5", b"[:5]"]
_BORDERS = ["", "", "0", "1", "7", "29", "30", "31", "-1", "-7", "-99", "10%", "50%", "-20%", "200%", "999999999999"]
_CARD = [
    {"config_name": "en", "default": True, "data_files": [{"split": "train", "path": ["en/a*.csv", "en/b.csv"]}]},
    {"config_name": "de", "data_dir": "de", "data_files": {"train": "*.jsonl"}},
    {"config_name": "all", "data_files": "**/*.csv"},
]
_CARD_WORDS = ["config_name", "default", "data_files", "data_dir", "split", "path", "en", "***", "a**", "[z-a]", "/"]


def _index(border):
    if border.endswith("%"):
        return round(int(border[:-1]) * len(_ROWS) / 100)
    return int(border) if border else None


def check_choice_of_rows(rng):
    name = rng.choice(_FILES)
    Path(name).write_bytes(files.WRITERS[name](_ROWS))
    most = rng.choice([None, None, 1, 10, 30, 99])
    options = {"chunk_bytes": rng.choice([30, 200, 9000]), "max_samples": most, "shuffle": rng.random() < 0.5}
    if rng.random() < 0.3:
        count = rng.randint(1, 99)
        repeats = Counter(row["question"] for row in files.rows(f"{name}#{count}", **options))
        counts = [repeats[row["question"]] for row in _ROWS]
        assert sum(counts) == min(count, most or count)
        assert max(counts) - min(counts) <= 1
        return COMPARED
    start = rng.choice(_BORDERS)
    stop = rng.choice(_BORDERS)
    found = files.rows(f"{name}[{start}:{stop}]", **options)
    expected = _ROWS[_index(start) : _index(stop)][:most]
    assert (sorted(found, key=_ROWS.index) if options["shuffle"] else found) == expected
    return COMPARED


def check_name(rng):
    files.write(Path("data/rows.jsonl"), files.jsonl(_ROWS))
    name = rng.choice(["data/rows.jsonl", "data", "data/*.jsonl", "**/r?ws.[a-z]sonl", "owner/name:subset@split"])
    name += rng.choice(["", "#7", "#" + "0" * 5000 + "7", "#999999999999", "[2:9]", "[-10%:]"])
    name = mutate_bytes(rng, name.encode(), _TOKENS).decode(errors="surrogateescape")
    # A command line has no longer words.
    if not is_local(name) or len(name) > 100_000:
        return REFUSED
    source = open_source(anchored(name) if rng.random() < 0.5 else name, seed=0)
    assert any(piece.chunk.read() for piece in islice(source.pieces(seed=0), 3))
    return ACCEPTED


def check_card(rng):
    paths = ["README.md", "de/a.jsonl", "en/a1.csv", "en/b.csv", "en/test.csv"]
    card = mutate_value(rng, _CARD, _CARD_WORDS)
    Path("card.txt").write_text(ascii(card))
    subset = rng.choice([None, "en", "de", "all"])
    splits, _ = paths_by_split("owner/name", subset, card, paths, rng.choice([1, DATA_VERSION]))
    assert all(splits.values())
    return ACCEPTED
