"""What each of trl's templates writes for a turn is read back as that turn."""

import pytest
from support import templates

from rayft.data.chat.replies import ReplyParser
from rayft.data.messages import Conversation
from rayft.data.rows import BadRow

NAMES = sorted(path.stem for path in templates.FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
TYPES = {"city": "string", "zip": "string", "days": "integer", "exact": "boolean", "tags": "array", "more": "object"}
PARAMETERS = {
    "type": "object",
    "properties": {name: {"type": kind, "description": "."} for name, kind in TYPES.items()},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": PARAMETERS}}
    for name in ("get_weather", "now")
]
ARGUMENTS = {"city": "北京, {a: b}", "zip": "10115", "days": -3, "exact": True, "tags": ["a", 2.5], "more": {"x": 1}}
WEATHER = {"name": "get_weather", "arguments": ARGUMENTS}
NOW = {"name": "now", "arguments": {}}
TURNS = [
    ("It is warm.\n\nVery.", "", []),
    ("It is warm.", "Let me see.\nYes.", []),
    ("", "", [WEATHER]),
    ("", "", [WEATHER, NOW]),
    ("I will look.", "", [WEATHER]),
    ("", "A tool knows.", [NOW]),
]


def parser_for(name):
    return ReplyParser(templates.encoder(name).template)


@pytest.mark.parametrize("name", NAMES)
def test_a_written_turn_is_read_back(name):
    template = templates.encoder(name).template
    parser = ReplyParser(template)
    checked = 0
    for content, reasoning, calls in TURNS:
        chat = Conversation(tools=TOOLS if calls else None)
        chat.say("user", "Is it warm?")
        parts = {"reasoning_content": reasoning, "tool_calls": [{"type": "function", "function": c} for c in calls]}
        chat.say("assistant", content, **{key: part for key, part in parts.items() if part})
        try:
            prompt, text = template.written_turn(chat, 1)
        except BadRow:
            continue  # The template has no place for a part of it.
        assert template.prompt(chat, 1) == prompt.removesuffix(template.answer_header)
        reply = parser.parse(text, prompt, chat.tools)
        if name == "gptoss" and content and calls:
            # It writes the text before a call just as it writes reasoning.
            reasoning = content
            content = ""
        assert (reply.content, reply.reasoning, reply.tool_calls) == (content, reasoning, calls), text
        checked += 1
    assert checked


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "now", "arguments": {"a": 1}\n</tool_call>'),
        ("qwen2_5", '<tool_call>{"name": "now", "arguments": {}}</tool_call><tool_call>{"name": "no'),
        ("qwen2_5", '<tool_call>{"name": "now", "arguments": {"a": NaN}}</tool_call>'),
        ("qwen2_5", '<tool_call>{"name": 3, "arguments": []}</tool_call>'),
        ("qwen2_5", "<tool_call>" + "[" * 100_000),
        ("qwen2_5", '{"name": "now", "arguments": {}}'),
        ("qwen3_5_nothink", "<tool_call>\n<function=now>\n<parameter=city>\nBer"),
        ("lfm2_2_5", "<|tool_call_start|>[now(a=open('x'))]<|tool_call_end|>"),
        ("llama3_1", '{"name": "Ada", "age": 36}'),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_no_whole_call_stays_text(name, text):
    reply = parser_for(name).parse(text, "", TOOLS)
    assert (reply.content, reply.tool_calls) == (text, [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2_5", '<tool_call>{"arguments": "{\\"days\\": 2}", "name": "now"}</tool_call>'),
        ("smollm2", '<tool_call>[{"name": "now", "arguments": {"days": 2}}]</tool_call>'),
        ("llama3_1", '<|python_tag|>{"name": "now", "parameters": {"days": 2}}'),
        ("gptoss", '<|channel|>commentary to=functions.now <|constrain|>json<|message|>{"days": 2}'),
    ],
)
def test_calls_as_models_write_them_unlike_their_templates(name, text):
    assert parser_for(name).parse(text, "", TOOLS).tool_calls == [{"name": "now", "arguments": {"days": 2}}]


def test_reasoning_that_was_cut_off_is_no_answer():
    reply = parser_for("qwen3").parse("So it is 4", "<|im_start|>assistant\n<think>\n")
    assert (reply.content, reply.reasoning) == ("", "So it is 4")
