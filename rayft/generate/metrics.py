"""The score of one answer. It is None where the metric does not apply, which never depends on the prediction."""

from __future__ import annotations

import importlib
import inspect
import math
import os
import sys
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import regex

from rayft.data.chat.calls import MALFORMED, STRICT_JSON
from rayft.data.chat.replies import Reply
from rayft.errors import InputError, first_line
from rayft.generate.numbers import read_final_number

# From the prediction, the reference and the parsed row.
Metric = Callable[[Reply, Reply | None, Any], float | None]

# These scripts have no spaces between words, so each character counts as one.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[{_UNSPACED}]|[[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]+", regex.VERSION1)


def exact_match(prediction: Reply, reference: Reply | None, _row: Any) -> float | None:
    if reference is None:
        return None
    return float(prediction.content == reference.content and _calls(prediction) == _calls(reference))


def final_number(prediction: Reply, reference: Reply | None, _row: Any) -> float | None:
    expected = read_final_number(reference.content) if reference else None
    return None if expected is None else float(read_final_number(prediction.content) == expected)


def rouge_l(prediction: Reply, reference: Reply | None, _row: Any) -> float | None:
    if not reference or not _Words.tokenize(reference.content):
        return None
    return _rouge_scorer().score(reference.content, prediction.content)["rougeL"].fmeasure


def chrf(prediction: Reply, reference: Reply | None, _row: Any) -> float | None:
    if not reference or not reference.content:
        return None
    return _chrf_scorer().sentence_score(prediction.content, [reference.content]).score / 100


def valid_json(prediction: Reply, reference: Reply | None, _row: Any) -> float | None:
    if reference and reference.tool_calls:
        return None
    try:
        STRICT_JSON.decode(prediction.content)
    except MALFORMED:
        return 0.0
    return 1.0


def tool_name(prediction: Reply, reference: Reply | None, _row: Any) -> float | None:
    if not reference or not reference.tool_calls:
        return None
    predicted = sorted(call["name"] for call in prediction.tool_calls)
    expected = sorted(call["name"] for call in reference.tool_calls)
    return float(predicted == expected)


def tool_arguments(prediction: Reply, reference: Reply | None, _row: Any) -> float | None:
    if not reference or not reference.tool_calls:
        return None
    return float(_calls(prediction) == _calls(reference))


_BUILT_IN: dict[str, Metric] = {
    metric.__name__: metric
    for metric in (exact_match, final_number, rouge_l, chrf, valid_json, tool_name, tool_arguments)
}


def load_metric(name: str) -> Metric:
    return _BUILT_IN[name] if name in _BUILT_IN else _own_metric(name)


def _calls(reply: Reply) -> list[str]:
    """In a form in which the order of calls and of keys makes no difference, and 1 is 1.0 but not true."""

    def spelled(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ",".join(sorted(f"{key!r}:{spelled(item)}" for key, item in value.items())) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(spelled, value)) + "]"
        return repr(int(value) if isinstance(value, float) and value.is_integer() else value)

    return sorted(map(spelled, reply.tool_calls))


class _Words:
    """rouge-score's own tokenizer drops all but the letters a to z and digits. For those, this gives the same."""

    @staticmethod
    def tokenize(text: str) -> list[str]:
        return _WORD.findall(unicodedata.normalize("NFKC", text).lower())


@cache
def _rouge_scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rougeL"], tokenizer=_Words)


@cache
def _chrf_scorer() -> Any:
    from sacrebleu.metrics import CHRF

    return CHRF()


def _own_metric(name: str) -> Metric:
    function = _import_function(name)
    parameters = list(inspect.signature(function).parameters)
    if parameters[0] == "reference" or parameters[1:2] == ["prediction"]:
        raise InputError(f"The metric {name} gets the prediction first, and then the reference. Swap its parameters.")
    takes_row = "row" in parameters

    def metric(prediction: Reply, reference: Reply | None, row: Any) -> float | None:
        reference_text = reference.text if reference else None
        keywords = {"row": row} if takes_row else {}
        try:
            score = function(prediction.text, reference_text, **keywords)
        except Exception as error:  # It is the user's code.
            raise InputError(f"The metric {name} raised {type(error).__name__}: {first_line(error)}") from error
        if score is None:
            return None
        with suppress(TypeError, ValueError, RuntimeError):
            if math.isfinite(score):
                return float(score)
        raise InputError(f"The metric {name} returned {repr(score)[:80]}. It must return a number, or None.")

    return metric


def _import_function(name: str) -> Callable[..., Any]:
    module_name, _, function_name = name.partition(":")
    # As under `python -m`, the module may be in the working directory.
    folder = os.getcwd()
    sys.path.insert(0, folder)
    try:
        importlib.invalidate_caches()
        function = getattr(importlib.import_module(module_name), function_name)
    except Exception as error:  # It is the user's code.
        cure = "Its module must be in the working directory, or installed."
        raise InputError(f"Cannot import the metric {name}: {first_line(error)}\n{cure}") from error
    finally:
        sys.path.remove(folder)
    try:
        inspect.signature(function).bind_partial("prediction", "reference")
    except (TypeError, ValueError):
        raise InputError(f"The metric {name} must be a function of (prediction, reference).") from None
    return function
