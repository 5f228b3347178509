"""run.json and checkpoint.json, against the files of the released version."""

import json
import shutil
from pathlib import Path

import pytest

from rayft import InputError
from rayft.checkpoint.format import CheckpointIndex, Run
from rayft.checkpoint.reading import read_index

STOPPED = Path(__file__).parents[1] / "fixtures/release-0.1/stopped"
CHECKPOINT = STOPPED / "checkpoints/step-000009"


@pytest.mark.parametrize(("kind", "folder"), [(Run, STOPPED), (CheckpointIndex, CHECKPOINT)])
def test_what_is_read_is_written_again_byte_for_byte(tmp_path, kind, folder):
    kind.read(str(folder)).write(str(tmp_path))
    assert (tmp_path / kind.file_name).read_bytes() == (folder / kind.file_name).read_bytes()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 7, "shards": "of a new kind"}, "saved by a newer rayft"),
        ({"records": {"../run.json": 1}}, "not a complete rayft checkpoint: records"),
        ({"state": None}, "not a complete rayft checkpoint: state"),
    ],
)
def test_an_index_that_cannot_be_trusted_is_refused(tmp_path, changes, message):
    index = Path(shutil.copy(CHECKPOINT / "checkpoint.json", tmp_path))
    index.write_text(json.dumps(json.loads(index.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        read_index(str(tmp_path))


def test_text_that_is_not_utf_8_is_kept(tmp_path):
    run = Run.read(str(STOPPED))
    run.system = "caf\udce9"
    run.identity["columns"] = {"r\udce9ponse": "response"}
    run.write(str(tmp_path))
    assert Run.read(str(tmp_path)) == run
