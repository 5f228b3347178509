"""Tokenizes several kinds of chat under every template of the trl package, and has the oracle judge each result.

Usage: make test-templates [FOLDERS=...]
Each folder adds its .jinja files. The exit status is 1 if a row is wrong, or if too few of trl's templates are right.
"""

import json
import sys
from collections import Counter, defaultdict
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from rayft.data.formats import interpret
from rayft.data.rows import BadRow
from support import templates
from support.template_oracle import Oracle, Wrong

TARGET = 0.95
_PARAMETERS = {
    "type": "object",
    "properties": {"quay": {"type": "string", "description": "Which."}},
    "required": ["quay"],
}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "High water.", "parameters": _PARAMETERS}}]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, reasoning=None):
    return {"role": "assistant", "content": text} | ({"reasoning_content": reasoning} if reasoning else {})


def tool_exchange(reasoning=None):
    call = {"id": "abcde1234", "type": "function", "function": {"name": "tide", "arguments": {"quay": "Northgate"}}}
    result = {"role": "tool", "tool_call_id": "abcde1234", "content": "0612 hours"}
    return [assistant("", reasoning) | {"tool_calls": [call]}, result]


SYSTEM = {"role": "system", "content": "Speak like a harbour master."}
FIRST = [user("When is high water?"), assistant("At six.")]
SECOND = [user("And low water?"), assistant("At noon.")]
THIRD = [user("Is the ferry running?"), assistant("Not today.")]
REASONED = [FIRST[0], assistant("At six.", "The table has it.")]
ROWS = {
    "plain": {"messages": FIRST},
    "system": {"messages": [SYSTEM, *FIRST, *SECOND]},
    "multi-turn": {"messages": [*FIRST, *SECOND, *THIRD]},
    "reasoning": {"messages": [*REASONED, SECOND[0], assistant("At noon.", "Half a tide later."), *THIRD]},
    "thinking on": {"messages": [*REASONED, *SECOND], "chat_template_kwargs": {"enable_thinking": True}},
    "thinking off": {"messages": [*FIRST, *SECOND], "chat_template_kwargs": {"enable_thinking": False}},
    "tools": {"messages": [FIRST[0], *tool_exchange(), FIRST[1], *SECOND], "tools": TOOLS},
    "tools, reasoning": {"messages": [FIRST[0], *tool_exchange("I must look."), REASONED[1]], "tools": TOOLS},
}


class Verdict(StrEnum):
    RIGHT = "right"
    # rayft refuses the row, and the oracle finds no way to make the template show it.
    IMPOSSIBLE = "refused, as the template cannot show it"
    MISSED = "refused, although the template can show it"
    WRONG = "wrong"


class Outcome(NamedTuple):
    verdict: Verdict
    detail: str = ""


def with_inline_reasoning(row):
    messages = []
    for message in row["messages"]:
        message = dict(message)
        if "reasoning_content" in message:
            message["content"] = f"<think>\n{message.pop('reasoning_content')}\n</think>\n\n{message['content']}"
        messages.append(message)
    return row | {"messages": messages}


def judge_row(oracle, encoder, row):
    encoded = templates.encode(encoder, json.dumps(row).encode())
    if encoded.reject:
        verdict = Verdict.MISSED if oracle.can_show(row) else Verdict.IMPOSSIBLE
        return Outcome(verdict, f"{encoded.reject.reason}: {encoded.reject.detail}")
    inline = templates.encode(encoder, with_inline_reasoning(row))
    if templates.as_lists(inline.examples) != templates.as_lists(encoded.examples):
        return Outcome(Verdict.WRONG, "inline reasoning gives other ids")
    # What rayft keeps for generation. It may add to the row's variables, and must not change them.
    kwargs = encoder.template.kwargs_for(interpret(row, ()).content) | row.get("chat_template_kwargs", {})
    try:
        oracle.judge(row, [(ids.tolist(), mask) for ids, mask, _ in templates.sequences(encoded)], kwargs)
    except Wrong as error:
        return Outcome(Verdict.WRONG, str(error))
    return Outcome(Verdict.RIGHT)


def judge_template(source):
    """The outcome for each kind of row."""
    oracle = Oracle(source)
    try:
        encoder = templates.encoder_for(oracle.tokenizer, date=datetime.now())
    except BadRow as error:
        verdict = Verdict.MISSED if oracle.can_show(ROWS["plain"]) else Verdict.IMPOSSIBLE
        return dict.fromkeys(ROWS, Outcome(verdict, f"{error.reason}: {error.detail}"))
    return {kind: judge_row(oracle, encoder, row) for kind, row in ROWS.items()}


def is_right(outcomes):
    """It trains on plain chats, and on every other kind of row that it can show."""
    verdicts = {outcome.verdict for outcome in outcomes.values()}
    return outcomes["plain"].verdict == Verdict.RIGHT and verdicts <= {Verdict.RIGHT, Verdict.IMPOSSIBLE}


def print_report(title, results):
    right = sum(map(is_right, results.values()))
    counts = Counter(outcome.verdict for outcomes in results.values() for outcome in outcomes.values())
    every_row = sum(
        {outcome.verdict for outcome in outcomes.values()} == {Verdict.RIGHT} for outcomes in results.values()
    )
    print(f"\n{title}: {right} of {len(results)} templates are right, and {every_row} take every kind of row.")
    for verdict in Verdict:
        print(f"  {counts[verdict]:5} rows {verdict}")
    names = defaultdict(list)
    for name, outcomes in results.items():
        for outcome in dict.fromkeys(outcomes.values()):
            kinds = [kind for kind in outcomes if outcomes[kind] == outcome]
            names[outcome, "every row" if len(kinds) == len(ROWS) else "; ".join(kinds)].append(name)
    for (outcome, kinds), group in sorted(names.items()):
        if outcome.verdict != Verdict.RIGHT:
            print(f"  [{kinds}] {outcome.verdict}. {outcome.detail}\n      {', '.join(group)}")


def main(folders):
    has_failed = False
    for folder in [templates.FOLDER, *map(Path, folders)]:
        files = sorted(folder.rglob("*.jinja"))
        if not files:
            sys.exit(f"There is no .jinja file in {folder}. Give a folder of chat templates.")
        results = {str(file.relative_to(folder).with_suffix("")): judge_template(file.read_text()) for file in files}
        is_trl = folder == templates.FOLDER
        print_report("trl" if is_trl else str(folder), results)
        verdicts = {outcome.verdict for outcomes in results.values() for outcome in outcomes.values()}
        misses_target = is_trl and sum(map(is_right, results.values())) < TARGET * len(results)
        has_failed |= Verdict.WRONG in verdicts or misses_target
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
