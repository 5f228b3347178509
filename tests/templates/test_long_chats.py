"""A chat of very many turns costs in proportion to the tokens kept, and gives what rendering every turn would."""

from functools import cache
from unittest import mock

import pytest
from support import templates, tiny
from support.cases import combinations
from support.template_oracle import byte_tokenizer
from support.template_sweep import SYSTEM, TOOLS, assistant, tool_exchange, user

from rayft.data.chat import examples
from rayft.data.chat.renderer import Renderer

# Its turns depend on their place, so a shortened chat does not show how they are written.
NUMBERED = tiny.CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index if m.role == 'user' }}").replace(
    "assistant\n", "assistant \n"
)
SOURCES = {"numbered": NUMBERED}


@cache
def tokenizer(name):
    return byte_tokenizer(SOURCES.get(name) or templates.source(name))


def chat(turns):
    return [message for turn in range(turns) for message in (user(f"Question {turn}?"), assistant(f"Answer {turn}."))]


def encode_and_count(name, row, **rules):
    """The encoded row, and how many messages the template was given for it in all."""
    encoder = templates.encoder_for(tokenizer(name), **rules)
    with mock.patch.object(Renderer, "render", autospec=True, side_effect=Renderer.render) as render:
        encoded = templates.encode(encoder, row)
    return encoded, sum(len(call.args[1]) for call in render.call_args_list)


@pytest.mark.parametrize("name", ["smollm2", "qwen3"])
@pytest.mark.parametrize("truncation", ["delete", "right"])
def test_the_turns_beyond_max_length_cost_nothing(name, truncation):
    rules = {"max_length": 1024, "truncation": truncation}
    short, short_cost = encode_and_count(name, {"messages": chat(100)}, **rules)
    long, long_cost = encode_and_count(name, {"messages": chat(2000)}, **rules)
    assert long_cost == short_cost
    assert templates.as_lists(long.examples) == templates.as_lists(short.examples)
    assert long.truncated if truncation == "right" else long.reject.reason == "too long"


@pytest.mark.parametrize(
    ("name", "rules"), [("smollm2", {"max_length": 10**6}), ("qwen3", {"max_length": 128, "truncation": "left"})]
)
def test_four_times_the_turns_cost_four_times_as_much(name, rules):
    _, short_cost = encode_and_count(name, {"messages": chat(100)}, **rules)
    long, long_cost = encode_and_count(name, {"messages": chat(400)}, **rules)
    assert not long.reject
    assert long_cost < 5 * short_cost


@pytest.mark.parametrize(
    ("name", "truncation"),
    combinations(
        ["qwen2_5", "qwen3", "numbered", "glm4moe", "gptoss", "gemma4_v10", "deepseekv3_v2", "mistral_large_4"],
        ["none", "left", "right"],
        quick=[("qwen2_5", "none"), ("numbered", "none"), ("qwen3", "left"), ("qwen3", "right")],
    ),
)
def test_the_examples_are_those_of_rendering_every_turn_whole(name, truncation):
    messages = [SYSTEM]
    for turn in range(24):
        calls = tool_exchange() if turn % 5 == 2 and name != "numbered" else []
        # The same texts come again and again, and not all of them are learned.
        messages += [user("Again?"), *calls, assistant(f"Yes, {turn % 2}.") | {"weight": int(turn % 7 != 3)}]
    row = {"messages": [*messages, user("Bye.")], "tools": TOOLS}
    rules = {} if truncation == "none" else {"max_length": 1400, "truncation": truncation}
    quick, _ = encode_and_count(name, row, **rules)
    with mock.patch.object(examples, "_FEW_ANSWERS", len(messages)):
        whole, _ = encode_and_count(name, row, **rules)
    assert whole.examples
    assert templates.as_lists(quick.examples) == templates.as_lists(whole.examples)
    assert quick.truncated == whole.truncated


def test_a_template_that_numbers_its_turns_is_not_shortened_on_the_left():
    template = NUMBERED + "{% if add_generation_prompt %}Only in a prompt: {% endif %}"
    own = byte_tokenizer(template)
    row = templates.encode(templates.encoder_for(own, max_length=128, truncation="left"), {"messages": chat(30)})
    assert len(row.examples) == 30
    for turn, (ids, *_) in enumerate(templates.sequences(row)):
        assert f"user {2 * turn + 1}\nQuestion {turn}?" in own.decode(ids)
