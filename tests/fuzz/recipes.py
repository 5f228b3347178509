"""Cases for each tool's recipes and flags, and for the files that they name."""

import json
from collections import defaultdict
from pathlib import Path

import yaml
from fuzz.mutations import NUMBERS, VALUES, is_local, mutate_bytes, mutate_value
from fuzz.runner import COMPARED, REFUSED

from rayft.cli.arguments import parse_arguments
from rayft.config import Config
from rayft.errors import InputError
from rayft.recipes import TOOLS, as_recipe, translate

_SCHEDULE = {"max_steps": 100, "save_steps": 0.5, "lr_scheduler_kwargs": {"min_lr": 1e-6, "num_decay_steps": 10}}
_CHATS = {"path": "org/chats", "type": "chat_template", "split": "train[:20%]", "field_messages": "talk"}
_CHATS |= {"message_property_mappings": {"role": "from"}, "roles": {"user": ["human"]}, "roles_to_train": ["gpt"]}
_RECIPES = {
    "rayft": [
        {"model": "org/model", "dataset": ["data/rows.jsonl"], "columns": {"ask": "prompt"}, "deepspeed": "zero.json"},
        {"model": "org/model", "chat_template_kwargs": {"brief": False}, "fsdp_config": "accelerate.yaml"},
    ],
    "llamafactory": [
        {"model_name_or_path": "org/model", "stage": "sft", "dataset": "pairs,chats", "lora_rank": 8, **_SCHEDULE},
        {"model_name_or_path": "org/model", "stage": "dpo", "dataset": "ranked", "pref_loss": "ipo", "pref_beta": 1},
        {"model_name_or_path": "org/model", "dataset": "photos", "image_max_pixels": 900, "crop_to_patches": True},
    ],
    "axolotl": [
        {"base_model": "org/model", "datasets": [_CHATS], "adapter": "lora", "batch_size": 8, **_SCHEDULE},
        {"base_model": "org/model", "datasets": [{"path": "data", "type": {"field_input": "a", "format": "{input}"}}]},
        {"base_model": "org/model", "rl": "dpo", "datasets": [{"path": "org/rows", "type": "chatml.intel"}]},
        {"base_model": "org/model", "processor_type": "Auto", "image_size": [8, 8], "datasets": ["data/rows.jsonl"]},
    ],
    "trl": [
        {"model_name_or_path": "org/model", "dataset_name": "data", "accelerate_config": "accelerate.yaml"},
        {"model_name_or_path": "org/model", "datasets": [{"path": "json", "data_files": {"train": ["a.json"]}}]},
        {"model_name_or_path": "org/model", "loss_type": ["sigmoid", "sft"], "loss_weights": [1, 2], "use_peft": True},
    ],
    "swift": [
        {"model": "org/qwen2", "tuner_type": "lora", "dataset": ["HF::org/rows:a/b#5"], "deepspeed": "zero.json"},
        {"model": "org/qwen2", "dataset": "data/rows.jsonl", "model_kwargs": {"IMAGE_MAX_TOKEN_NUM": 9}, **_SCHEDULE},
        {"model": "org/qwen2", "rlhf_type": "gkd", "teacher_model": "org/large", "lmbda": 0},
    ],
}
_NAMED_FILES = {
    "data/dataset_info.json": {
        "pairs": {"file_name": "rows.jsonl", "num_samples": 7, "columns": {"prompt": "ask", "response": "tell"}},
        "chats": {"hf_hub_url": "org/chats", "split": "sft", "formatting": "sharegpt", "tags": {"user_tag": "human"}},
        "ranked": {"file_name": "rows.jsonl", "ranking": True, "columns": {"chosen": "good", "rejected": "bad"}},
        "photos": {"file_name": "rows.jsonl", "columns": {"images": "images"}},
    },
    "data/rows.jsonl": {"messages": [{"role": "user", "content": [{"type": "image"}]}], "images": [{"path": "a.png"}]},
    "zero.json": {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}},
    "accelerate.yaml": {"distributed_type": "FSDP", "num_processes": 2, "fsdp_config": {"fsdp_offload_params": True}},
}
_USUAL_VALUES = [True, False, 1, 2, 0.5, "a", ["a"], {"a": "prompt"}, '{"a": "prompt"}', *NUMBERS]
# Keys on which the rules of others depend.
_SHARED_KEYS = ["columns", "objective", "adapter", "target_modules", "processor_kwargs", "num_workers"]
_SHARED_KEYS += ["sequence_parallel_size", "dataset", "val_dataset", "chat_template_kwargs", "rope_scaling"]
_YAML_TOKENS = [b"\n", b" ", b"\t", b": ", b"- ", b"? ", b"[", b"]", b"{", b"}", b'"', b"'", b",", b"#", b"\0", b"\xff"]
_YAML_TOKENS += [b"&a ", b"*a", b"---\n", b"<<: ", b"|\n", b"%YAML 1.1\n"]


def _bomb(level):
    """Each level names the one before it nine times."""
    levels = [f"&b{number} " + level.replace("*", f"*b{number - 1}") for number in range(1, 12)]
    return f"[&b0 {{a: x}}, {', '.join(levels)}]"


_YAML_VALUES = ["&a [*a]", "&a {a: *a}", "*a", "[" * 3000, "[" * 200 + "]" * 200, "{[a]: b}", "{a: 1, a: [2]}", "="]
_YAML_VALUES += [_bomb("[*, *, *, *, *, *, *, *, *]"), _bomb("{!!merge <<: [*, *, *, *, *, *, *, *, *]}")]
_YAML_VALUES += ["{a: 2026-13-45}", "{a: 0x" + "f" * 5000 + "}", "{1: a, b: c}", '"\\UFFFFFFFF"', '"\\ud800"', '"\\0"']
_YAML_VALUES += [
    f"!!{tag} {text}"
    for tag in ("int", "float", "bool", "timestamp", "binary", "set", "map", "pairs", "python/name:a")
    for text in ("x", "1", "''", "{a: b}", "[{a: b}]")
]


def _write_named_files(rng):
    Path("data").mkdir()
    texts = []
    for name, value in _NAMED_FILES.items():
        content = json.dumps(mutate_value(rng, value) if rng.random() < 0.2 else value).encode()
        if rng.random() < 0.05:
            content = mutate_bytes(rng, content, _YAML_TOKENS)
        Path(name).write_bytes(content)
        texts.append(content.decode("latin-1"))
    return " ".join(texts)


def _one_key_of_each_rule(rng, tool):
    """Most keys have no effect. Picking by the rule's code gives the others their turn."""
    by_code = defaultdict(list)
    for key, rule in TOOLS[tool].rules.items():
        by_code[rule.apply.__code__].append(key.replace("*", "a"))
    return [rng.choice(keys) for keys in by_code.values()]


def _some_settings(rng, tool):
    settings = dict(rng.choice(_RECIPES[tool]))
    own_keys = _one_key_of_each_rule(rng, tool)
    for _ in range(rng.choice([0, 1, 1, 2, 3])):
        keys = rng.choice([own_keys, own_keys, list(Config.model_fields), _SHARED_KEYS])
        settings[rng.choice(keys)] = rng.choice(rng.choice([_USUAL_VALUES, VALUES]))
    changed = mutate_value(rng, settings, own_keys) if rng.random() < 0.5 else settings
    if not isinstance(changed, dict):
        return settings
    return dict(rng.sample(list(changed.items()), len(changed)))


def check_recipe(rng):
    tool = rng.choice(list(_RECIPES))
    named = _write_named_files(rng)
    settings = _some_settings(rng, tool)
    # As `rayft.convert` takes them.
    flags = {key: settings.pop(key) for key in list(settings) if rng.random() < 0.1}
    special = rng.choice([*settings, *_SHARED_KEYS]) if rng.random() < 0.15 else None
    text = yaml.safe_dump({key: value for key, value in settings.items() if key != special}, sort_keys=False)
    if special:
        text += f"{special}: {rng.choice(_YAML_VALUES)}\n"
    content = mutate_bytes(rng, text.encode(), _YAML_TOKENS) if rng.random() < 0.15 else text.encode()
    Path("recipe.yaml").write_bytes(content)
    Path("flags.txt").write_text(ascii(flags))
    if not is_local(f"{named} {flags} {content.decode('latin-1')}"):
        return REFUSED
    return _check_round_trip(translate("recipe.yaml", flags, rng.choice([tool, None]), notes=[]).config)


def check_flags(rng):
    tool = rng.choice(["swift", *_RECIPES])
    named = _write_named_files(rng)
    words = ["train"]
    for key, value in _some_settings(rng, tool).items():
        values = value if isinstance(value, list) else [value]
        words += [f"--{key}", *(item if isinstance(item, str) else json.dumps(item) for item in values)]
    Path("flags.txt").write_text(ascii(words))
    if not is_local(" ".join([named, *words])):
        return REFUSED
    return _check_round_trip(parse_arguments(words).config)


def _check_round_trip(config):
    """What `rayft convert` prints must give the same settings."""
    Path("converted.yaml").write_text(as_recipe(config))
    try:
        again = translate("converted.yaml", {}, "rayft", notes=[]).config
    except InputError as error:
        raise AssertionError(f"The converted recipe is refused: {error}") from None
    assert as_recipe(again) == as_recipe(config)
    return COMPARED
