"""Other tools' recipes and flags. The recipes here are written for these tests."""

import json
import shlex
from dataclasses import fields
from textwrap import dedent

import pytest
import trl
from transformers import TrainingArguments

import rayft
from rayft import InputError
from rayft.cli import main
from rayft.cli.arguments import parse_arguments
from rayft.recipes import TOOLS

LLAMA_FACTORY = """
    model_name_or_path: org/model
    stage: sft
    do_train: true
    finetuning_type: lora
    lora_rank: 16
    lora_target: q_proj,v_proj
    dataset: pairs, chats
    max_samples: 100
    val_size: 0.1
    template: llama3
    plot_loss: true
    ddp_timeout: 180000000
    resume_from_checkpoint: null
"""
DATASET_INFO = {
    "pairs": {
        "file_name": "pairs.json",
        "num_samples": 7,
        "columns": {"prompt": "ask", "response": "tell", "system": "system"},
    },
    "chats": {
        "hf_hub_url": "org/chats",
        "subset": "en",
        "split": "sft",
        "formatting": "sharegpt",
        "columns": {"messages": "talk"},
    },
    "clips": {"file_name": "clips.json", "columns": {"videos": "videos"}},
    "odd": {"file_name": "odd.json", "formatting": "sharegpt", "tags": {"user_tag": "client"}},
}
AXOLOTL = """
    base_model: org/model
    datasets:
      - path: org/chats
        type: chat_template
        split: train[:20%]
        field_messages: talk
        message_property_mappings: {role: from, content: value}
      - path: org/files
        data_files: [a.jsonl]
        type: alpaca
    val_set_size: 0.05
    sequence_len: 4096
    sample_packing: true
    micro_batch_size: 2
    gradient_accumulation_steps: 4
    num_epochs: 2
    optimizer: paged_adamw_8bit
    lr_scheduler: cosine
    learning_rate: 0.0002
    bf16: auto
    tf32: false
    evals_per_epoch: 4
    strict: false
    wandb_project:
    special_tokens: {pad_token: <pad>, eos_token: <end>}
"""
TRL = """
    model_name_or_path: org/model
    dataset_name: org/rows
    warmup_steps: 0.1
"""
SWIFT = "--model org/model --tuner_type lora --dataset HF::org/rows:a/b#5 --load_from_cache_file true --model_name A B"


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/dataset_info.json").write_text(json.dumps(DATASET_INFO))

    def recipe(text, more=""):
        (tmp_path / "recipe.yaml").write_text(dedent(text) + more)
        return "recipe.yaml"

    return recipe


def parse(line):
    return parse_arguments(["train", *shlex.split(line)]).config


def assert_has(config, **settings):
    assert {name: getattr(config, name) for name in settings} == settings


def test_llamafactory(recipe):
    translation = rayft.convert(recipe(LLAMA_FACTORY))
    assert translation.tool == "LLaMA-Factory"
    config = translation.config
    assert_has(
        config, lora_alpha=32, target_modules=["q_proj", "v_proj"], max_length=2048, truncation_strategy="proportional"
    )
    assert_has(config, learning_rate=5e-5, num_train_epochs=3, per_device_train_batch_size=8, warmup_ratio=0)
    assert_has(config, dataset=["data/pairs.json#7", "org/chats:en@sft"], max_samples=100, split_dataset_ratio=0.1)
    ignored = dict.fromkeys(["input", "history", "tools"], "ignore")
    assert config.columns == ignored | {"ask": "prompt", "tell": "response", "system": "system", "talk": "messages"}
    for key in ("template", "plot_loss", "ddp_timeout"):
        assert any(key in note for note in translation.notes)
    assert parse("recipe.yaml --lora_rank 4").lora_alpha == 8


def test_axolotl(recipe):
    config = parse(recipe(AXOLOTL))
    assert_has(config, train_type="full", dataset=["org/chats[:20%]", "hf://datasets/org/files/a.jsonl"], packing=True)
    assert_has(config, max_length=4096, per_device_train_batch_size=2, num_train_epochs=2, optim="adamw_8bit")
    assert_has(config, torch_dtype=None, eos_token="<end>", columns={"talk": "messages"}, report_to=[], strict=False)
    more = "adapter: qlora\nload_in_4bit: true\nlora_r: 32\nlora_target_linear: true\ndeepspeed: zero3_offload\n"
    config = parse(recipe(AXOLOTL, more))
    assert_has(config, train_type="lora", adapter=None, quant_bits=4, lora_rank=32, target_modules=["all-linear"])
    assert_has(config, strategy="fsdp", offload=None)
    assert_has(
        parse("recipe.yaml --adapter org/adapter --strict"), adapter="org/adapter", train_type="lora", strict=True
    )


def test_the_defaults_of_trl_are_those_of_its_own_classes(recipe):
    theirs = {field.name: field.default for kind in (trl.SFTConfig, trl.ModelConfig) for field in fields(kind)}
    config = parse(recipe(TRL))
    names = """learning_rate num_train_epochs per_device_train_batch_size gradient_accumulation_steps max_length packing
        lr_scheduler_type weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm seed"""
    assert_has(config, **{name: theirs[name] for name in names.split()})
    assert_has(config, train_type="full", warmup_ratio=0.1, warmup_steps=0, train_on_prompt="messages")
    config = parse("--config recipe.yaml --use_peft --assistant_only_loss --eval_strategy steps")
    assert_has(config, lora_rank=theirs["lora_r"], lora_alpha=theirs["lora_alpha"], lora_dropout=theirs["lora_dropout"])
    assert_has(config, target_modules=["peft-default"], train_on_prompt=False, val_dataset=["org/rows@test"])
    assert parse(recipe(TRL, "max_length: null\n")).max_length is None


def test_every_key_of_trl_and_of_transformers_has_a_rule():
    kinds = (trl.SFTConfig, trl.ModelConfig, trl.ScriptArguments, trl.DatasetMixtureConfig)
    assert not [
        field.name for kind in kinds for field in fields(kind) if field.init and not TOOLS["trl"].rule_for(field.name)
    ]
    for name in ("llamafactory", "swift"):
        assert not [
            field.name for field in fields(TrainingArguments) if field.init and not TOOLS[name].rule_for(field.name)
        ]


def test_swift(monkeypatch):
    config = parse(SWIFT)
    assert_has(config, weight_decay=0.1, adam_beta2=0.95, lora_dropout=0.05, num_train_epochs=3, warmup_ratio=0)
    assert_has(config, dataset=["org/rows:a#5", "org/rows:b#5"], global_batch_size=16, learning_rate=1e-4)
    assert parse(f"{SWIFT} --loss_scale last_round --per_device_train_batch_size 3").global_batch_size == 18
    config = parse(f"{SWIFT} --val_dataset v --split_dataset_ratio 0.1 --eval_use_evalscope --eval_dataset gsm8k")
    assert_has(config, val_dataset=["v"], split_dataset_ratio=0)
    monkeypatch.setenv("NPROC_PER_NODE", "4")
    assert_has(parse(SWIFT), num_workers=4, per_device_train_batch_size=1, gradient_accumulation_steps=4)


def test_what_version_0_1_accepted_keeps_its_meaning(recipe):
    released = "--model m --tuner_type lora --dataset d --bf16 true --deepspeed zero2 --dataloader_num_workers 4"
    assert_has(parse(released), weight_decay=0, lora_dropout=0, num_train_epochs=1, global_batch_size=None)
    assert parse(f"{released} --from swift").weight_decay == parse(f"{released} --use_dora").weight_decay == 0.1
    config = parse(recipe("model_name_or_path: m\nfinetuning_type: lora\ncutoff_len: 99\ndataset: a,b\nstage:\n"))
    assert_has(config, lora_alpha=32, truncation_strategy="delete", dataset=["a,b"])
    assert parse("--model m --bf16 true --torch_dtype bfloat16 --use_dora").weight_decay == 0


@pytest.mark.parametrize("text", [LLAMA_FACTORY, AXOLOTL, TRL])
def test_flags_replace_a_model_data_and_a_deepspeed_file_that_do_not_exist(recipe, plan, text):
    path = recipe(
        text.replace("pairs, chats", "unknown").replace("type: alpaca", "type: odd"), "deepspeed: absent.json\n"
    )
    with pytest.raises(InputError, match="deepspeed takes"):
        parse(path)
    chosen = plan("0.5B", "--dataset rows.jsonl --strategy ddp --accelerator H100", recipe=path)
    assert chosen.train_type == ("lora" if text == LLAMA_FACTORY else "full")
    assert parse(f"{path} --dataset rows.jsonl --deepspeed zero2").columns == {}


@pytest.mark.parametrize("text", [LLAMA_FACTORY, AXOLOTL, TRL, None])
def test_a_converted_recipe_is_the_same_run(recipe, capfd, text):
    line = recipe(text) if text else SWIFT
    original = parse(line)
    assert main(["convert", *shlex.split(line)]) == 0
    converted = rayft.convert(recipe(capfd.readouterr().out))
    assert (converted.tool, converted.notes, converted.config.model_dump()) == ("rayft", [], original.model_dump())


def test_all_problems_come_at_once_and_no_secret_does(recipe, capfd):
    text = LLAMA_FACTORY.replace("stage: sft", "stage: ppo").replace("pairs, chats", "clips,odd,absent")
    more = "use_galore: true\ncutof_len: 9\nlora_dropout: 7\nsequence_len: 5\nhf_hub_token: very-secret\n"
    assert main(["plan", recipe(text, more)]) == 2
    errors = capfd.readouterr().err
    parts = ["stage ppo is refused", "it has videos", "role client", "absent is refused", "use_galore is refused"]
    parts += ["Did you mean cutoff_len?", "lora_dropout must be", "rayft calls it max_length", "LLaMA-Factory's"]
    assert [part for part in parts if part not in errors] == []
    assert "very-secret" not in errors


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("sequence_len", "Give max_length"),
        ("micro_batch_size", "Give per_device_train_batch_size"),
        ("val_size", "Give split_dataset_ratio"),
        ("stage", "Give objective"),
        ("plot_loss", "Leave it out"),
        ("sample_size", "lists the settings"),
    ],
)
def test_no_suggestion_misleads(name, hint):
    with pytest.raises(InputError, match=hint):
        parse(f"--model m --{name} 1")


def test_keys_that_fit_two_tools_need_from(recipe):
    with pytest.raises(InputError, match="LLaMA-Factory or TRL"):
        parse(recipe("model_name_or_path: m\nsave_strategy: steps\n"))
    assert parse("recipe.yaml --from trl").train_type == "full"


@pytest.mark.parametrize("value", ["x", "-1", "1e999", "nan", [], ["a", {"b": None}], {"a": ["b"]}, "{"], ids=str)
@pytest.mark.parametrize("tool", TOOLS)
def test_no_value_of_any_key_gives_a_traceback(recipe, tool, value):
    outcomes = set()
    for key in TOOLS[tool].rules:
        try:
            rayft.convert(tool=tool, **{TOOLS[tool].model_key: "m", key.replace("*", "x"): value})
            outcomes.add("accepted")
        except InputError:
            outcomes.add("refused")
    assert outcomes == {"accepted", "refused"}


def test_trl_takes_a_folders_splits_apart_and_its_text_before_other_columns(recipe, tmp_path):
    (tmp_path / "rows").mkdir()
    for name in ("train.jsonl", "test.jsonl"):
        (tmp_path / "rows" / name).write_text("{}")
    config = parse(recipe(TRL.replace("org/rows", "rows"), "eval_strategy: epoch\n"))
    assert_has(config, dataset=["rows/train.jsonl"], val_dataset=["rows/test.jsonl"], columns={"text": "text"})
    with pytest.raises(InputError, match="second split"):
        parse("recipe.yaml --dataset_name rows/train.jsonl")


def test_a_flag_wins_over_the_recipes_other_keys(recipe):
    path = recipe(LLAMA_FACTORY, "bf16: true\nsave_strategy: epoch\neval_dataset: pairs\n")
    config = parse(f"{path} --fp16 true --save_steps 5 --dataset own.jsonl --val_size 0")
    assert_has(config, torch_dtype="float16", save_steps=5)
    assert "ignore" not in config.columns.values()


def test_details_of_axolotl(recipe):
    more = "warmup_steps: 0\ntensor_parallel_size: 2\ncontext_parallel_size: 2\n"
    config = parse(recipe(AXOLOTL.replace("type: alpaca", "type: completion"), more))
    assert_has(config, warmup_ratio=0, sequence_parallel_size=4, columns={"talk": "messages", "text": "text"})


def test_a_harmless_key_brings_no_other_defaults(recipe):
    assert parse("--model m --tuner_type lora --run_name x --push_to_hub").weight_decay == 0
    with pytest.raises(InputError, match="logging_dir is a key of transformers' Trainer"):
        parse(recipe("model: m\nlogging_dir: logs\n"))


@pytest.mark.parametrize("text", [LLAMA_FACTORY, AXOLOTL, TRL, TRL + "    dataset_text_field: body\n"])
def test_ignoring_a_column_keeps_what_the_recipe_says_of_the_others(recipe, text):
    wanted = parse(recipe(text)).columns | {"id": "ignore"}
    assert len(wanted) > 1
    assert parse(f"""{recipe(text)} --columns '{{"id": "ignore"}}'""").columns == wanted
    assert parse(recipe(text, "columns: {id: ignore}\n")).columns == wanted


def test_a_flag_wins_for_its_column_and_its_purpose_and_says_what_it_replaces(recipe):
    translation = rayft.convert(recipe(LLAMA_FACTORY), columns={"draft": "response", "talk": "ignore"})
    named = {name: purpose for name, purpose in translation.config.columns.items() if purpose != "ignore"}
    assert named == {"ask": "prompt", "draft": "response", "system": "system"}
    assert """replaces the recipe's {"tell": "response"}""" in " ".join(translation.notes)

    translation = rayft.convert(recipe("model: m\ncolumns: {tell: response}\n"), columns={"id": "ignore"})
    assert translation.config.columns == {"id": "ignore"}
    assert """replaces the recipe's {"tell": "response"}""" in " ".join(translation.notes)
