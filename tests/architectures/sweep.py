"""`make test-models`: judges every class in transformers, and rewrites the table in docs/models.md.

Usage: python -m architectures.sweep [CLASS ...]. With classes, it prints only their verdicts.
"""

import argparse
import json
import multiprocessing
import os
import re
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import conftest  # noqa: F401 (the tests' environment, which keeps the ranks on loopback)
import transformers
from support.architectures import all_classes

from architectures.judging import RIGHT, judge

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
MARK = "<!-- `make test-models` writes everything below this line. -->"
TARGET = 0.9


def judge_quietly(name):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        return {"name": name} | judge(name, folder)


def short_name(name):
    """Without the usual ending. A star marks a class that also takes images or sound."""
    return re.sub("ForConditionalGeneration$", r"\\*", name.removesuffix("ForCausalLM"))


def reason(result):
    """Without the class's own names, so that classes with one reason share a row."""
    text = re.sub(r"^.*? rayft can train: |\. Give a model.*$| Please note.*$", "", result["why"])
    text = re.sub(r"^\w+ (needs another package): .*requires the (\w+).*", r"\1, \2", text)
    text = re.sub(r" \(.*\)?$", "", text) if result["verdict"] != "fallback" else text
    return text.replace("|", "/")


def row_title(result):
    if result["verdict"] != "fast":
        titles = {"fallback": "Fallback", "refused": "Refused", "unbuilt": "Not tested", "wrong": "WRONG"}
        return f"{titles[result['verdict']]}: {reason(result)}"
    if result["mixers"]:
        return "Fast, with mixers in batches"
    return "Fast" if result["separable"] else "Fast, without shared prefixes or sequence parallelism"


def totals(results):
    counts = Counter(result["verdict"] for result in results)
    right = sum(counts[verdict] for verdict in RIGHT)
    return (
        f"Of the {len(results)} classes in transformers {transformers.__version__}, {right} train right "
        f"({right / len(results):.1%}): {counts['fast']} on the fast path and {counts['fallback']} on a fallback. "
        f"{counts['refused']} are refused, {counts['unbuilt']} could not be tested, and {counts['wrong']} are wrong."
    )


def table(results):
    rows = defaultdict(list)
    for result in results:
        rows[row_title(result)].append(short_name(result["name"]))
    order = ["Fast", "Fallback", "Refused", "Not", "WRONG"]
    titles = sorted(rows, key=lambda title: (order.index(re.match(r"\w+", title)[0]), -len(rows[title])))
    lines = ["| Result | Classes |", "|---|---|", *(f"| {title} | {', '.join(rows[title])} |" for title in titles)]
    with_router_loss = ", ".join(short_name(result["name"]) for result in results if result.get("router_loss"))
    return "\n".join([totals(results), "", *lines, "", f"`--router_aux_loss_coef` works on {with_router_loss}.", ""])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classes", nargs="*")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--json", type=Path, help="gets one line for each class, with any traceback")
    arguments = parser.parse_args()

    results = []
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("fork")) as pool:
        for result in pool.map(judge_quietly, arguments.classes or all_classes()):
            results.append(result)
            print(f"{result['name']}: {result['verdict']} {result['why']}", flush=True)
            if arguments.json:
                arguments.json.write_text("".join(json.dumps(result) + "\n" for result in results))
    print(totals(results))
    has_failed = any(result["verdict"] == "wrong" for result in results)
    if not arguments.classes:
        PAGE.write_text(f"{PAGE.read_text().partition(MARK)[0]}{MARK}\n\n{table(results)}")
        has_failed |= sum(result["verdict"] in RIGHT for result in results) < TARGET * len(results)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
