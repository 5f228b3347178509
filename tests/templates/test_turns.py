"""Where a turn starts and ends, and the forms in which templates want their messages."""

import json
from functools import cache

import pytest
from support import templates, tiny
from support.template_oracle import byte_tokenizer
from support.template_sweep import FIRST, REASONED, ROWS, SECOND, SYSTEM, TOOLS, assistant, tool_exchange, user
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rayft.data.chat.replies import ReplyParser

SYSTEM_ON_LAST_QUESTION = """\
{%- set rule = messages[0].content + ' ' if messages[0].role == 'system' else '' %}
{%- for message in messages | rejectattr('role', 'eq', 'system') %}
    {%- if message.role == 'assistant' %}{{ message.content + eos_token }}
    {%- else %}[INST]{{ rule if loop.last }}{{ message.content }}[/INST]
    {%- endif %}
{%- endfor %}"""
NEEDS_SHORT_IDS = """\
{%- for message in messages %}
    {%- for call in message.tool_calls or [] %}
        {%- if call.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}
        {{- call.id + ':' + call.function | tojson }}
    {%- endfor %}
    {%- if message.role == 'tool' %}{{ message.tool_call_id + '=' }}{% endif %}
    {{- message.content + (eos_token if message.role == 'assistant' else '\\n') }}
{%- endfor %}"""


@cache
def encoder(template):
    """`template` is the name of one in the trl package, or its text."""
    tokenizer = byte_tokenizer(template if "{" in template else templates.source(template))
    return tokenizer, templates.encoder_for(tokenizer)


def turns(template, row):
    """The prompt and the learned text of each example's last turn."""
    tokenizer, own_encoder = encoder(template)
    encoded = templates.encode(own_encoder, row)
    assert not encoded.reject, encoded.reject
    pairs = []
    for ids, loss_mask, _ in templates.sequences(encoded):
        learned = templates.learned_texts(tokenizer, ids, loss_mask)[-1]
        pairs.append((tokenizer.decode(ids).rpartition(learned)[0], learned))
    return pairs


def stock_prompt(template, messages, **options):
    return encoder(template)[0].apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)


def test_a_turn_without_an_end_token_ends_with_the_marker_of_the_next_role():
    tokenizer, own_encoder = encoder("glm4moe")
    [sequence] = templates.sequences(templates.encode(own_encoder, ROWS["tools"]))
    ends = [text[text.rindex("<") :] for text in templates.learned_texts(tokenizer, *sequence)]
    assert ends == ["<|observation|>", "<|user|>", "<|user|>"]
    assert own_encoder.template.endings.stops == ["<|user|>", "<|observation|>"]


def test_a_turn_that_no_token_follows_ends_with_the_eos_token():
    assert turns("llava_next", ROWS["plain"])[0][1].endswith("At six.</s>")


def test_the_stop_token_is_not_the_one_that_also_ends_the_reasoning():
    [(_, learned)] = turns("inkling", {"messages": REASONED})
    assert learned.endswith("At six.<|end_message|><|content_model_end_sampling|>")
    assert encoder("inkling")[1].template.endings.stops == ["<|content_model_end_sampling|>"]


def test_a_generation_prompt_that_is_always_written_is_not_learned():
    assert turns("llama3_1_v2", ROWS["plain"])[0][1] == "At six.<|eot_id|>"


def test_a_row_is_rejected_if_inference_would_stop_inside_its_turn():
    call = "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}<|im_end|>{% endif %}"
    template = tiny.CHATML.replace("{% endfor %}", call + "{% endfor %}")
    assert templates.encode(encoder(template)[1], ROWS["tools"]).reject.reason == "template ends the turn early"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3_8", "The table has it.\n</think>\n\nAt six.<|im_end|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>The table has it.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>At six.<|return|>",
        ),
        ("gemma4_v10", "<|channel>thought\nThe table has it.\n<channel|>At six.<turn|>"),
        # These three hide the reasoning of a finished answer.
        ("gemma4", "<|channel>thought\nThe table has it.\n<channel|>At six.<turn|>"),
        ("deepseek_r1_distill", "The table has it.\n</think>\n\nAt six.<｜end▁of▁sentence｜>"),  # noqa: RUF001
        ("deepseekv3_v5", "The table has it.</think>At six.<｜end▁of▁sentence｜>"),  # noqa: RUF001
        # This one knows no reasoning.
        ("qwen2_5", "<think>\nThe table has it.\n</think>\n\nAt six.<|im_end|>"),
    ],
)
def test_inline_reasoning_and_a_reasoning_field_give_the_same_example(name, expected):
    inline = [FIRST[0], assistant("<think>\nThe table has it.\n</think>\n\nAt six.")]
    assert turns(name, {"messages": inline}) == turns(name, {"messages": REASONED})
    assert turns(name, {"messages": inline})[0][1] == expected


def test_each_answer_follows_the_empty_think_block_that_only_a_prompt_has():
    messages = [*FIRST, *SECOND]
    assert turns("gemma4_v10", {"messages": messages}) == [
        (stock_prompt("gemma4_v10", messages[:1]), "At six.<turn|>"),
        (stock_prompt("gemma4_v10", messages[:3]), "At noon.<turn|>"),
    ]


def test_an_answer_without_reasoning_closes_the_think_block_that_the_prompt_opens():
    assert turns("glm4_7", ROWS["plain"]) == [(stock_prompt("glm4_7", FIRST[:1]), "</think>At six.<|user|>")]


@pytest.mark.parametrize("answer", ["thought is free", "<b>Six</b>", "model"])
def test_an_answer_that_starts_like_the_end_of_the_prompt_is_learned_whole(answer):
    assert turns("gemma4_v10", {"messages": [FIRST[0], assistant(answer)]})[0][1] == f"{answer}<turn|>"


def test_a_system_prompt_that_moves_to_the_last_question_is_where_inference_has_it():
    messages = [SYSTEM, *FIRST, *SECOND]
    assert turns(SYSTEM_ON_LAST_QUESTION, {"messages": messages}) == [
        ("[INST]Speak like a harbour master. When is high water?[/INST]", "At six.</s>"),
        (stock_prompt(SYSTEM_ON_LAST_QUESTION, messages[:4]), "At noon.</s>"),
    ]


def test_a_template_that_wants_arguments_as_text_gets_them_as_the_row_has_them():
    call, result = tool_exchange()
    call["tool_calls"][0]["function"]["arguments"] = '{"quay":"Köln"}'
    messages = [FIRST[0], call, result, FIRST[1]]
    [(prompt, learned)] = turns("deepseekv3_v5", json.dumps({"messages": messages, "tools": TOOLS}).encode())
    assert prompt + learned == encoder("deepseekv3_v5")[0].apply_chat_template(messages, TOOLS, tokenize=False)


@pytest.mark.parametrize("ids", [(None, None), ("call_number_one", "call_number_two")])
def test_a_template_that_wants_call_ids_gets_ids_that_tie_each_result_to_its_call(ids):
    calls = [{"id": given, "name": name, "arguments": {}} for given, name in zip(ids, ("tide", "wind"), strict=True)]
    results = [{"role": "tool", "tool_call_id": given, "content": text} for given, text in zip(ids, "TW", strict=True)]
    if ids[0]:
        results.reverse()
    messages = [FIRST[0], assistant("") | {"tool_calls": calls}, *results, FIRST[1]]
    [(prompt, _)] = turns(NEEDS_SHORT_IDS, {"messages": messages})
    tide_id = prompt.partition(':{"name": "tide"')[0][-9:]
    wind_id = prompt.partition(':{"name": "wind"')[0][-9:]
    assert tide_id != wind_id
    assert f"{tide_id}=T\n" in prompt
    assert f"{wind_id}=W\n" in prompt


def test_a_template_that_wants_content_parts_gets_them():
    question = user([{"type": "text", "text": FIRST[0]["content"]}])
    assert turns("idefics3", ROWS["plain"]) == [(stock_prompt("idefics3", [question]), " At six.<end_of_utterance>")]


def test_a_template_that_wants_thinking_parts_gets_them():
    content = (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ '[THINK]' + part.thinking + '[/THINK]' if part.type == 'thinking' else part.text }}{% endfor %}{% endif %}"
    )
    template = tiny.CHATML.replace("{{ m.content }}", content)
    assert turns(template, {"messages": REASONED})[0][1] == "[THINK]The table has it.[/THINK]At six.<|im_end|>"


def test_no_token_reaches_from_the_prompt_into_the_answer_under_a_tokenizer_that_adds_a_first_space():
    vocabulary = {piece: index for index, piece in enumerate(["?", "▁", "Q", "A", ":", "▁A"])}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "A")], unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    template = "{% for m in messages %}{{ m.content + (': ' if m.role == 'user' else eos_token) }}{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)
    row = templates.encode(templates.encoder_for(tokenizer), {"prompt": "Q", "response": "A"})
    [(ids, loss_mask, _)] = templates.sequences(row)
    assert tokenizer.convert_ids_to_tokens(ids[~loss_mask]) == ["▁", "Q", ":", "▁"]
    assert tokenizer.convert_ids_to_tokens(ids[loss_mask]) == ["A", "</s>"]


def test_an_answer_that_speaks_of_the_closing_tag_is_not_split():
    text = "Close it with `</think>` and go on."
    assert turns("qwen3_8", {"messages": [FIRST[0], assistant(text)]})[0][1].endswith(f"{text}<|im_end|>")


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_reasoning_that_was_cut_off_is_rejected(name):
    row = {"messages": [FIRST[0], assistant("<think>\nThe table")]}
    assert templates.encode(encoder(name)[1], row).reject.reason == "unclosed think block"


@pytest.mark.parametrize(
    "call",
    [
        "{{ f.name }}({% for key, value in f.arguments.items() %}{{ key }}={{ value }}, {% endfor %})",
        "{{ dict(f.arguments, name=f.name) | tojson }}",
    ],
    ids=["texts without quotes", "arguments beside the name"],
)
def test_calls_in_a_form_that_cannot_be_read_back_stay_text(call):
    template = (
        "{% for m in messages %}{{ m.content }}"
        "{% for f in (m.tool_calls or []) | map(attribute='function') %}" + call + "{% endfor %}"
        "{{ eos_token if m.role == 'assistant' else ': ' }}{% endfor %}"
    )
    parser = ReplyParser(templates.encoder_for(tiny.tokenizer(template)).template)
    reply = parser.parse("add(a=one)")
    assert (reply.content, reply.tool_calls) == ("add(a=one)", [])
