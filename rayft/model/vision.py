"""The parts of a model that images pass through, and which of them are trained. They are recognized by their names."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

from torch import nn

from rayft.model.architecture import text_decoder, unused_towers
from rayft.model.module_paths import is_within, last_name

if TYPE_CHECKING:
    from rayft.config import Config

Role = Literal["tower", "projector"]

_NOT_FOR_SEEING = re.compile("audio|speech|sound|talker|vq|generation")
_PROJECTOR = re.compile("project|connector|merger|adapter|aligner|resampler|perceiver|table")
_TOWER = re.compile("^(?!embed_).*(vis|tower|vit|image_encoder|sam)(?!.*norm)")


def vision_roles(lm: Any) -> dict[str, Role]:
    """By the paths of the outermost modules. A projector that is built into its tower comes after that tower."""
    roles: dict[str, Role] = {}
    for path in unused_towers(lm):
        name = last_name(path)
        module = lm.get_submodule(path)
        if _NOT_FOR_SEEING.search(name) or not list(module.parameters()):
            continue
        if _PROJECTOR.search(name) or not _TOWER.search(name):
            roles[path] = "projector"
            continue
        roles[path] = "tower"
        roles |= {f"{path}.{child}": "projector" for child, _ in module.named_children() if _PROJECTOR.search(child)}
    return roles


def role_of(path: str, roles: dict[str, Role]) -> Role | None:
    """Of a module or a parameter."""
    return next((role for start, role in reversed(roles.items()) if is_within(path, [start])), None)


def trained_roles(config: Config) -> set[Role]:
    flags: dict[Role, bool] = {"tower": config.train_vision_tower, "projector": config.train_projector}
    return {role for role, is_trained in flags.items() if is_trained}


def frozen_towers(lm: Any, config: Config) -> list[str]:
    """The outermost modules outside the text side in which nothing is trained."""
    trained = trained_roles(config)
    roles = vision_roles(lm) if trained else {}

    def search(path: str) -> list[str]:
        module = lm.get_submodule(path)
        inner_roles = {role_of(inner, roles) for inner, _ in module.named_modules(prefix=path)}
        if inner_roles.isdisjoint(trained):
            return [path]
        return [frozen for name, _ in module.named_children() for frozen in search(f"{path}.{name}")]

    return [frozen for path in unused_towers(lm) for frozen in search(path)]


def freeze_untrained_parts(lm: Any, config: Config) -> None:
    """For full fine-tuning."""
    for path in frozen_towers(lm, config):
        lm.get_submodule(path).requires_grad_(False)
    if not config.use_images:
        return
    roles = vision_roles(lm)
    for name, parameter in lm.named_parameters():
        role = role_of(name, roles)
        if role and role not in trained_roles(config):
            parameter.requires_grad_(False)
    # Such as the embedding that ends a row of an image's patches.
    for parameter in merging_module(lm).parameters(recurse=False):
        parameter.requires_grad_(parameter.requires_grad and config.train_projector)


def merging_module(lm: Any) -> Any:
    """The innermost one that has both the vision side and the text decoder."""
    needed = {text_decoder(lm), *map(lm.get_submodule, vision_roles(lm))}
    holder = lm
    while True:
        inner = next((child for child in holder.children() if needed <= set(child.modules())), None)
        if inner is None:
            return holder
        holder = inner


def vision_modules(lm: Any) -> list[nn.Module]:
    """The outermost ones."""
    towers = unused_towers(lm)
    return [lm.get_submodule(path) for path in vision_roles(lm) if path in towers]


def use_stock_attention_in_towers(lm: Any) -> None:
    """transformers has given them the text side's, which may be rayft's causal one."""
    text_config = lm.config.get_text_config()
    for name in lm.config.sub_configs:
        if getattr(lm.config, name) is not text_config:
            lm.set_attn_implementation({name: "eager"})
            with suppress(ValueError):
                lm.set_attn_implementation({name: "sdpa"})
