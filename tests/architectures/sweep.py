"""`make test-models`: judges every class in transformers, and rewrites the tables in docs/models.md.

Usage: python -m architectures.sweep [--text | --images] [CLASS ...]. With classes, it prints only their verdicts.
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
from functools import partial
from pathlib import Path

import conftest  # noqa: F401 (the tests' environment, which keeps the ranks on loopback)
import transformers
from support.architectures import all_classes

from architectures import with_processor
from architectures.judging import RIGHT, judge
from architectures.judging_images import judge_with_images

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
MARK = "<!-- `make test-models` writes everything below this line. -->"
IMAGES_HEADING = "### With images"
TITLES = {
    "fast": "Fast",
    "fallback": "Fallback",
    "refused": "Refused",
    "no processor": "Processor does not run here",
    "unbuilt": "Not tested",
    "wrong": "WRONG",
}
TARGET = 0.9


def judge_quietly(judge_class, name):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        return {"name": name} | judge_class(name, folder)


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
        return f"{TITLES[result['verdict']]}: {reason(result)}"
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


def image_totals(results):
    counts = Counter(result["verdict"] for result in results)
    return (
        f"Of the {len(results)} image-text-to-text classes, {counts['fast']} train right with images on the fast path, "
        f"and {counts['fallback']} on a fallback. {counts['refused']} are refused, {counts['no processor']} have a "
        f"processor that does not run where this table was made, {counts['unbuilt']} could not be tested, "
        f"and {counts['wrong']} are wrong."
    )


def table(results):
    rows = defaultdict(list)
    for result in results:
        rows[list(TITLES).index(result["verdict"]), row_title(result)].append(short_name(result["name"]))
    ordered = sorted(rows.items(), key=lambda row: (row[0][0], -len(row[1])))
    lines = [f"| {title} | {', '.join(names)} |" for (_, title), names in ordered]
    return "\n".join(["| Result | Classes |", "|---|---|", *lines])


def text_section(results):
    with_router_loss = ", ".join(short_name(result["name"]) for result in results if result.get("router_loss"))
    return "\n\n".join([totals(results), table(results), f"`--router_aux_loss_coef` works on {with_router_loss}."])


def rewrite_page(text_results, image_results):
    """A section that has no results stays as it is."""
    head, _, generated = PAGE.read_text().partition(MARK)
    text, _, images = (part.strip() for part in generated.partition(IMAGES_HEADING))
    if text_results:
        text = text_section(text_results)
    if image_results:
        images = f"{image_totals(image_results)}\n\n{table(image_results)}"
    sections = [head + MARK, text, IMAGES_HEADING, images] if images else [head + MARK, text]
    PAGE.write_text("\n\n".join(sections) + "\n")


def sweep(judge_class, names, arguments):
    results = []
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("fork")) as pool:
        for result in pool.map(partial(judge_quietly, judge_class), names):
            results.append(result)
            print(f"{result['name']}: {result['verdict']} {result['why']}", flush=True)
            if arguments.json:
                with arguments.json.open("a") as file:
                    file.write(json.dumps(result) + "\n")
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classes", nargs="*")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--text", action="store_true", help="only rows of text")
    only.add_argument("--images", action="store_true", help="only rows with images")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--no-write", action="store_true", help="leaves docs/models.md as it is")
    parser.add_argument("--json", type=Path, help="gets one line for each class, with any traceback")
    arguments = parser.parse_args()
    if arguments.json:
        arguments.json.write_text("")

    text_results = []
    image_results = []
    if not arguments.images:
        text_results = sweep(judge, arguments.classes or all_classes(), arguments)
        print(totals(text_results))
    names = [name for name in with_processor.all_classes() if name in arguments.classes or not arguments.classes]
    if names and not arguments.text:
        image_results = sweep(judge_with_images, names, arguments)
        print(image_totals(image_results))

    has_failed = any(result["verdict"] == "wrong" for result in text_results + image_results)
    if not arguments.classes:
        has_failed |= sum(result["verdict"] in RIGHT for result in text_results) < TARGET * len(text_results)
    if not arguments.classes and not arguments.no_write:
        rewrite_page(text_results, image_results)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
