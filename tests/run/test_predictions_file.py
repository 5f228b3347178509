"""What the file of `rayft predict` refuses."""

import json
from contextlib import closing
from datetime import datetime

import pytest

from rayft import InputError
from rayft.run.predict import PredictOptions
from rayft.run.predictions_file import PredictionsFile

IDENTITY = {"model": "m", "processor": {"max_pixels": 200}}


def open_file(folder, identity):
    return closing(PredictionsFile(str(folder / "out.jsonl"), identity, datetime.now(), overwrite=False, say=print))


@pytest.fixture
def answered(tmp_path):
    with open_file(tmp_path, IDENTITY) as file:
        file.append({"source": "rows.jsonl", "prediction": "yes"})
    return tmp_path


def test_a_setting_that_is_dropped_counts_as_changed(answered):
    with pytest.raises(InputError, match=r"processor was .*200.*, and is now null"):
        open_file(answered, {"model": "m"})


def test_a_newer_format_asks_for_an_upgrade(answered):
    record = answered / ".out.jsonl.rayft/predictions.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="newer rayft"):
        open_file(answered, IDENTITY)


def test_a_damaged_lease_is_told(answered):
    (answered / ".out.jsonl.rayft/lease.json").write_bytes(bytes(100))
    with pytest.raises(InputError, match=r"lease\.json is damaged\. Remove it"):
        open_file(answered, IDENTITY)


@pytest.mark.parametrize("name", ["out.feather", "out.jsonl.zstd", "out.JSONL.gz", "out.gz", "out/"])
def test_the_name_of_another_format_is_refused(name):
    with pytest.raises(InputError, match="plain JSONL"):
        PredictOptions(output=name)
