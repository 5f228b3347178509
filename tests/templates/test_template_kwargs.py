"""chat_template_kwargs and enable_thinking, from a row or a setting to the prompt of `rayft chat`."""

import json
import shutil

import pytest
from support import clusters, plain, ranks, templates, tiny
from support.template_oracle import byte_tokenizer
from support.template_sweep import FIRST, REASONED, TOOLS

from rayft.cli import main

WITH_MOOD = "{{ mood | default('calm') }}{{ ' thinking' if enable_thinking }}\n" + tiny.CHATML


def prompt_of(name, row, **settings):
    tokenizer = byte_tokenizer(templates.source(name))
    encoder = templates.encoder_for(tokenizer, template_kwargs=settings)
    [(ids, loss_mask, _)] = templates.sequences(templates.encode(encoder, row))
    return tokenizer.decode(ids[: loss_mask.argmax()])


def stock_prompt(name, **kwargs):
    tokenizer = byte_tokenizer(templates.source(name))
    template = tokenizer.chat_template.replace('strftime_now("%Y-%m-%d")', f'"{templates.DATE:%Y-%m-%d}"')
    return tokenizer.apply_chat_template(
        FIRST[:1], chat_template=template, add_generation_prompt=True, tokenize=False, **kwargs
    )


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("gemma4_v10", {"enable_thinking": True}),
        ("gptoss", {"reasoning_effort": "high"}),
        ("laguna_v3", {"enable_thinking": True}),
        ("qwen3", {"enable_thinking": False}),
    ],
)
def test_a_row_and_the_setting_reach_the_template(name, kwargs):
    expected = stock_prompt(name, **kwargs)
    assert expected != stock_prompt(name)
    assert prompt_of(name, {"messages": FIRST}, **kwargs) == expected
    assert prompt_of(name, {"messages": FIRST, "chat_template_kwargs": kwargs}) == expected
    # As a table holds it.
    assert prompt_of(name, {"messages": FIRST, "chat_template_kwargs": json.dumps(kwargs)}) == expected


def test_a_row_wins_over_the_setting_key_by_key():
    row = {"messages": FIRST, "chat_template_kwargs": {"reasoning_effort": "low", "model_identity": None}}
    prompt = prompt_of("gptoss", row, reasoning_effort="high", model_identity="A pilot.")
    assert prompt == stock_prompt("gptoss", reasoning_effort="low", model_identity="A pilot.")


def test_reasoning_turns_thinking_on_unless_it_was_turned_off():
    assert prompt_of("gemma4_v10", {"messages": REASONED}) == stock_prompt("gemma4_v10", enable_thinking=True)
    tokenizer = byte_tokenizer(templates.source("gemma4_v10"))
    encoder = templates.encoder_for(tokenizer, template_kwargs={"enable_thinking": False})
    assert templates.encode(encoder, {"messages": REASONED}).reject.reason == "reasoning while thinking is off"


@pytest.mark.parametrize("kwargs", ["high", {"enable_thinking": "false"}, {"add_generation_prompt": False}])
def test_a_row_with_unusable_kwargs_is_rejected(kwargs):
    encoder = templates.encoder_for(tiny.tokenizer())
    row = {"messages": FIRST, "chat_template_kwargs": kwargs}
    assert templates.encode(encoder, row).reject.reason == "malformed chat_template_kwargs"


@pytest.fixture
def inspect(model_dir, tmp_path, capfd):
    def inspect(row, status=0, **settings):
        given = {"model": model_dir(), "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", [row])} | settings
        capfd.readouterr()
        assert main(["inspect", *clusters.flags(given)]) == status
        return " ".join("".join(capfd.readouterr()).split())

    return inspect


def test_what_the_template_ignores_gets_a_warning(inspect):
    output = inspect({"messages": FIRST, "tools": TOOLS}, chat_template_kwargs='{"reasoning_efort": "high"}')
    assert "Some rows have tools, which the chat template never shows" in output
    assert "does not read reasoning_efort" in output
    output = inspect({"messages": FIRST, "tools": TOOLS}, chat_template=templates.FOLDER / "qwen2_5.jinja")
    assert "never shows" not in output


def test_reasoning_under_a_prompt_that_asks_for_none_gets_a_warning(inspect):
    template = templates.FOLDER / "mistral_medium_3_5.jinja"
    assert "reasoning_effort is none" in inspect({"messages": REASONED}, chat_template=template)
    row = {"messages": REASONED, "chat_template_kwargs": {"reasoning_effort": "high"}}
    assert "reasoning_effort is none" not in inspect(row, chat_template=template)


def test_prepared_data_keeps_the_kwargs_of_its_rows(model_dir, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"messages": FIRST, "chat_template_kwargs": {"mood": "foggy"}}])
    assert (
        main(["prepare", *clusters.flags({"model": model_dir(), "dataset": rows, "output_dir": tmp_path / "p"})]) == 0
    )
    assert ranks.prepare(model=model_dir(), dataset=tmp_path / "p")[1].template_kwargs == {"mood": "foggy"}


def test_settings_that_contradict_each_other_are_refused(inspect):
    settings = {"enable_thinking": "true", "chat_template_kwargs": '{"enable_thinking": false}'}
    assert "contradicts" in inspect({"messages": FIRST}, status=2, **settings)


def test_a_template_that_only_the_processor_has_is_used(inspect, model_dir, tmp_path):
    model = shutil.copytree(model_dir(), tmp_path / "model")
    (model / "chat_template.jinja").unlink()
    (model / "chat_template.json").write_text(json.dumps({"chat_template": WITH_MOOD}))
    assert "calm <|im_start|>user" in inspect({"messages": FIRST}, model=model)


def test_chat_has_the_kwargs_of_the_setting_and_of_most_rows(model_dir, tmp_path, monkeypatch):
    template = tmp_path / "own.jinja"
    template.write_text(WITH_MOOD)
    rows = [{"messages": FIRST, "chat_template_kwargs": {"mood": mood}} for mood in ("stormy", "foggy", "stormy")]
    settings = {"dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "chat_template": template}
    run = tmp_path / "run"
    ranks.train(model=model_dir(), output_dir=run, enable_thinking=True, max_steps=1, save_steps=1, **settings)
    assert main(["export", str(run), "--merge", "--output_dir", str(tmp_path / "merged")]) == 0
    first_lines = []
    generate = type(plain.load(model_dir())).generate

    def watched(lm, input_ids, **options):
        first_lines.append(tiny.tokenizer().decode(input_ids[0]).partition("<")[0].strip())
        return generate(lm, input_ids, **options)

    monkeypatch.setattr("transformers.LlamaForCausalLM.generate", watched)
    question = ["--prompt", "Q", "--max_new_tokens", "1"]
    for source in (run, run / "checkpoints/step-000001", tmp_path / "merged"):
        assert main(["chat", str(source), *question]) == 0
    others = ["--enable_thinking", "false", "--chat_template_kwargs", '{"mood": "sunny"}']
    assert main(["chat", str(run), *question, *others]) == 0
    assert first_lines == ["stormy thinking"] * 3 + ["sunny"]
    assert "mood: stormy" in (tmp_path / "merged/README.md").read_text()
