"""Ids and labels under stock chat templates."""

import copy
import json
import random
import re

import pytest
from support import templates, tiny
from support.templates import encode, encoder, learned_texts, sequences, tokenizer
from tokenizers import processors
from transformers import AutoTokenizer

from rayft import Config
from rayft.data.tokenizer_loading import load_tokenizer

WITH_TOOLS = ["qwen2_5", "qwen3", "llama3_1", "gptoss"]
NAMES = [*WITH_TOOLS, "gemma3", "mistral", "phi4", "smollm2"]
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks up.", "parameters": parameters}}
    for name, parameters in [
        ("weather", {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}),
        ("add", {"type": "object", "properties": {"a": {"type": "number", "description": "What.", "default": 1.5}}}),
    ]
]


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return ([{"role": "system", "content": system}] if system else []) + turns


def tool_chat(arguments):
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    calling = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "RESULT 9"}]
    return [*chat("Weather in Köln?"), *calling, {"role": "assistant", "content": "Mild."}, *chat("Thanks", "Welcome")]


def labels(name, row):
    result = encode(encoder(name), row)
    assert not result.reject, result.reject
    return [text for sequence in sequences(result) for text in learned_texts(tokenizer(name), *sequence)]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "messages",
    [chat("Hi", "Hello."), chat("Même?", "Même?", "2+2", "4 😀", "assistant", "user", system="Be brief.")],
    ids=["single", "multi"],
)
def test_chats_match_the_oracle(name, messages):
    row = encode(encoder(name), {"messages": messages})
    templates.assert_matches_oracle(name, messages, None, row)
    assert len(row.examples) == (3 if name in ("qwen3", "gptoss") and len(messages) > 2 else 1)


@pytest.mark.parametrize("name", WITH_TOOLS)
@pytest.mark.parametrize("as_text", [False, True])
def test_tool_calls_match_the_oracle_whether_arguments_are_text_or_objects(name, as_text):
    arguments = {"city": 'Köln "am" Rhein'}
    row = {"messages": tool_chat(json.dumps(arguments) if as_text else arguments), "tools": TOOLS}
    encoded = encode(encoder(name), json.dumps(row).encode())
    templates.assert_matches_oracle(name, tool_chat(arguments), TOOLS, encoded)
    assert "RESULT" not in "".join(labels(name, row))


@pytest.mark.parametrize("name", [*NAMES, "phi3", "llama3_2", "qwen3_5_think", "deepseek_r1_distill"])
def test_random_conversations_never_get_a_label_on_user_text(name):
    rng = random.Random(name)

    def text(word):
        filler = ["", " ", "\n", "\n\n", "assistant", "user\n", "é", "{{ x }}", ".", "same"]
        return rng.choice(filler) + word + rng.choice(filler)

    for _ in range(30):
        turns = rng.randint(1, 4)
        texts = [text(f"{('ASK', 'SAY')[index % 2]}{index // 2}") for index in range(2 * turns + rng.randrange(2))]
        learned = labels(name, {"messages": chat(*texts, system=rng.choice([None, "RULE"]))})
        assert [re.findall(r"ASK\d|SAY\d|RULE", run) for run in learned] == [[f"SAY{n}"] for n in range(turns)]
        assert all(run.endswith(">") for run in learned), "each turn ends with its end token, and no newline"


def test_an_answer_that_starts_with_a_newline_is_learned_whole():
    """In one text, its newline and the header's would become one token, which no prompt ends with."""
    row = {"messages": chat("Hi", "\n\nHello")}
    [(ids, learned, _)] = sequences(encode(encoder("qwen2_5"), row))
    prompt = templates.stock("qwen2_5", chat("Hi"), add_generation_prompt=True).input_ids
    assert ids[: learned.argmax()].tolist() == prompt
    assert labels("qwen2_5", row) == ["\n\nHello<|im_end|>"]


def test_each_qwen3_turn_is_learned_in_the_context_that_it_has_at_inference():
    messages = chat("Q1", "<think>\nR1\n</think>\n\nA1", "Q2", "A2")
    messages[3]["reasoning_content"] = "R2"
    examples = sequences(encode(encoder("qwen3"), {"messages": messages}))
    for (ids, learned, _), turn in zip(examples, (1, 3), strict=True):
        prompt = templates.stock("qwen3", messages[:turn], add_generation_prompt=True).input_ids
        assert ids[: learned.argmax()].tolist() == prompt
    assert labels("qwen3", {"messages": messages}) == [f"<think>\nR{n}\n</think>\n\nA{n}<|im_end|>" for n in (1, 2)]


@pytest.mark.parametrize(
    ("name", "messages", "reason"),
    [
        ("deepseek_r1_distill", chat("Q", "MARKER <think>R</think>A"), "template drops answer text"),
        (
            "qwen3",
            [*chat("Q"), {"role": "assistant", "content": "<think>R</think>A", "thinking": "S"}],
            "two reasonings",
        ),
        ("smollm2", tool_chat({}), "template drops tool calls"),
        ("phi4", tool_chat({}), "template drops tool calls"),
        ("llama3_1", [*chat("Q"), tool_chat({})[1] | {"content": "Let me see."}], "template drops answer text"),
        (
            "gptoss",
            [*chat("Q"), {"role": "assistant", "tool_calls": [{"name": "add"}] * 2}],
            "template drops tool calls",
        ),
        ("mistral", [*chat("Q"), *chat("Q", "A")], "template error"),
    ],
)
def test_a_row_is_rejected_if_the_template_would_lose_part_of_it(name, messages, reason):
    assert encode(encoder(name), {"messages": messages}).reject.reason == reason


def test_a_rule_that_vanishes_once_there_is_an_answer_stays_in_the_prompt():
    template = "{% if messages[-1].role == 'user' %}Mind this rule. {% endif %}" + tiny.CHATML
    own = tiny.tokenizer(template)
    [(ids, learned, _)] = sequences(encode(templates.encoder_for(own), {"messages": chat("Q", "A")}))
    assert (
        own.decode(ids[: learned.argmax()]) == "Mind this rule. <|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    )
    assert learned_texts(own, ids, learned) == ["A<|im_end|>"]


def test_generation_marks_make_no_difference():
    row = {"messages": tool_chat({"city": "Oslo"}), "tools": TOOLS}
    assert labels("qwen2_5_training", row) == labels("qwen2_5", row)


def test_a_header_is_no_label_even_if_the_template_has_no_generation_prompt():
    own = tiny.tokenizer(tiny.CHATML.partition("{% if")[0])
    [sequence] = sequences(encode(templates.encoder_for(own), {"messages": chat("Q", "A")}))
    assert learned_texts(own, *sequence) == ["A<|im_end|>"]


@pytest.mark.parametrize("name", ["llama3_2", "gptoss"])
def test_the_date_is_pinned(name):
    [sequence] = sequences(encode(encoder(name), {"messages": chat("Q", "A")}))
    assert "2001" in tokenizer(name).decode(sequence.input_ids)


@pytest.mark.parametrize("row", [{"messages": chat("Q", "A")}, {"text": "Plain"}, {"text": "<s>Plain</s>"}])
def test_there_is_one_bos(row):
    own = copy.deepcopy(tokenizer("llama3"))
    own.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", own.bos_token_id)]
    )
    [sequence] = sequences(encode(templates.encoder_for(own), row))
    ids = sequence.input_ids.tolist()
    assert (ids[0], ids.count(own.bos_token_id)) == (own.bos_token_id, 1)
    if "text" in row:
        assert ids[-1] == own.eos_token_id
        assert ids[-2] != own.eos_token_id


@pytest.mark.parametrize("answer", ["Yes", "A much longer answer.", "Yes<|endoftext|>"])
def test_a_base_model_gets_a_plain_template_and_learns_one_end_token_although_that_pads(tmp_path, answer):
    AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>").save_pretrained(tmp_path)
    own, notes = load_tokenizer(Config(model=tmp_path))
    [(ids, learned, _)] = sequences(encode(templates.encoder_for(own), {"prompt": "Well?", "completion": answer}))
    answer = answer.removesuffix("<|endoftext|>")
    assert own.decode(ids) == f"User: Well?\n\nAssistant: {answer}<|endoftext|>\n\n"
    assert learned_texts(own, ids, learned) == [f" {answer}<|endoftext|>"]
    assert "plain" in notes[0]


def test_an_answer_is_not_learned_without_the_tool_result_that_it_rests_on():
    messages = tool_chat({})[:4]
    messages[1] |= {"weight": 0}
    assert encode(encoder("phi4"), {"messages": messages}).reject.reason == "template drops a tool message"
    assert labels("llama3_1", {"messages": messages}) == ["Mild.<|eot_id|>"]
