"""Damaged input gives an `InputError` or a rejected row: no traceback, no hang, and no row lost in silence.

A case follows from its seed, which is also the name of the folder that keeps its files if it fails.
"""

import os
import re
from functools import partial

import pytest
from fuzz import names, recipes, rows, runner, table_files, text_files

# Each with its number of cases in the quick pass.
TARGETS = {
    "jsonl": (text_files.check_jsonl, 60),
    "json": (text_files.check_json, 80),
    "csv": (text_files.check_csv, 60),
    "text": (text_files.check_text, 20),
    "compressed": (text_files.check_compressed, 100),
    "tables": (table_files.check_table, 100),
    "spreadsheets": (table_files.check_spreadsheet, 15),
    "choice_of_rows": (names.check_choice_of_rows, 50),
    "names": (names.check_name, 100),
    "cards": (names.check_card, 200),
    "rows": (rows.check_row, 500),
    "image_rows": (rows.check_image_row, 100),
    "recipes": (recipes.check_recipe, 200),
    "flags": (recipes.check_flags, 25),
}
WITHOUT_ORACLE = {"names", "cards", "rows", "image_rows"}
LONG_PASS_FACTOR = 20


# Pillow warns of each damaged tag.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")


def fuzz(target, seed, factor, folder):
    check, count = TARGETS[target]
    if target == "rows":
        check = partial(check, rows.text_encoders())
    elif target == "image_rows":
        check = partial(check, rows.image_encoder(folder))
    return runner.run_cases(check, [f"{seed}-{number}" for number in range(count * factor)], folder)


def assert_passes(target, report):
    first = [f"{folder}\n{problem}" for folder, problem in report.failures.items()][:3]
    assert not first, f"{len(report.failures)} cases fail:\n" + "\n".join(first)
    # A refusal is a good end for one case, so only their number shows a reader that refuses too much.
    wanted = runner.ACCEPTED if target in WITHOUT_ORACLE else runner.COMPARED
    assert report.outcomes[wanted] >= report.outcomes.total() / 20, report.outcomes


@pytest.mark.parametrize("target", TARGETS)
def test_a_quick_pass(target, tmp_path):
    assert_passes(target, fuzz(target, "quick", 1, tmp_path))


@pytest.mark.chaos
@pytest.mark.parametrize("target", TARGETS)
def test_a_long_pass(target, tmp_path):
    assert_passes(target, fuzz(target, os.environ.get("CHAOS_SEED", "0"), LONG_PASS_FACTOR, tmp_path))


@pytest.mark.parametrize(
    ("check", "problem"),
    [
        (lambda rng: {}["key"], "KeyError"),
        (lambda rng: bytearray(2 * runner.MEMORY_BYTES), "MemoryError"),
        (lambda rng: re.match("(a+)+b", "a" * 99), "ended with status"),
    ],
)
def test_the_runner_notices_a_failure_and_goes_on(check, problem, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "PROCESSOR_SECONDS", 0.2)
    report = runner.run_cases(check, ["first", "second"], tmp_path)
    assert [problem in text for text in report.failures.values()] == [True, True]
