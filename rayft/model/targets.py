"""Which weights get an adapter.

all-linear means every linear layer of the text decoder, and the matrices of its experts. It leaves out routers, the
output layer, the layers of a Mamba block that its kernels read directly, and layers whose adapter could not be merged
or loaded. A vision part that is trained gets adapters on all of its linear layers, whatever the names are.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rayft.errors import InputError
from rayft.model.architecture import embedding_paths, output_layer_of, shared_weights, unused_towers
from rayft.model.experts import router_paths, stacked_expert_weights
from rayft.model.module_paths import ends_with, is_within, last_name, parent_path
from rayft.model.renaming import lost_on_loading
from rayft.model.vision import frozen_towers, role_of, trained_roles, vision_roles

if TYPE_CHECKING:
    from rayft.config import Config

ALL_LINEAR = "all-linear"
# What PEFT adapts in this kind of model if it is given no names.
_PEFT_DEFAULT = "peft-default"
_PATTERN_SIGNS = frozenset("*+?|([\\")
# Recipes give these to mean all of attention and the MLP, also for a model that has other names for them.
_USUAL_SEVEN = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
# The experts' two input matrices are stored as one.
_FUSED = "gate_up_proj"
_FUSED_PARTS = ({"gate_proj", "up_proj"}, {"w1", "w3"})
_EXPERT_ALIASES = {"w2": "down_proj"}
_READ_BY_MAMBA_KERNELS = ("out_proj", "x_proj", "dt_proj", "conv1d")


@dataclass(frozen=True, kw_only=True)
class Targets:
    # Both as PEFT takes them: the ends of paths.
    modules: list[str]
    parameters: list[str]
    # For the plan.
    description: str

    def fused_pattern(self, value: int) -> dict[str, int]:
        """Two matrices in one get twice the rank and alpha. PEFT does the same, under this key."""
        is_fused = any(name.endswith(_FUSED) for name in self.parameters)
        return {rf".*\.{_FUSED}": 2 * value} if is_fused else {}


class _Parts:
    """The paths of a model's parts that can have an adapter, and of those that cannot."""

    def __init__(self, lm: Any) -> None:
        towers = unused_towers(lm)
        self.modules = {path: module for path, module in lm.named_modules() if not is_within(path, towers)}
        self.stacked = [path for path in stacked_expert_weights(lm) if not is_within(path, towers)]
        self.routers = [path for path in router_paths(lm) if path in self.modules]
        mamba_blocks = [
            path for path, module in self.modules.items() if hasattr(module, "A_log") and hasattr(module, "D")
        ]
        self.in_mamba = {f"{block}.{name}" for block in mamba_blocks for name in _READ_BY_MAMBA_KERNELS}
        output_layer = output_layer_of(lm)
        self.linear = [
            path
            for path, module in self.modules.items()
            if module is not output_layer
            and path not in self.in_mamba
            and not is_within(path, self.routers)
            and _is_plain_linear(module)
        ]


@dataclass
class _Selection:
    """The paths of the modules and of the bare weights that get an adapter."""

    modules: list[str]
    parameters: list[str]
    # For the plan: what gets none.
    left_out: list[str] = field(default_factory=list)

    @property
    def paths(self) -> list[str]:
        return self.modules + self.parameters

    def remove(self, paths: set[str]) -> None:
        self.modules = [path for path in self.modules if path not in paths]
        self.parameters = [path for path in self.parameters if path not in paths]


def choose_targets(lm: Any, config: Config) -> Targets:
    parts = _Parts(lm)
    names = _as_names(lm, parts, config)
    title = "Adapters"
    if set(names) == _USUAL_SEVEN and not all(_exists(parts, name) for name in names):
        title = "Adapters, as for all-linear, since the model has other names than the usual seven"
        names = [ALL_LINEAR]

    chosen = _named(parts, [name for name in names if name != ALL_LINEAR], config)
    if ALL_LINEAR in names:
        _add_all_linear(chosen, lm, parts)
    chosen.modules += _vision_layers(lm, config)
    saved = saved_paths(lm, config)
    chosen.remove({path for path in chosen.paths if is_within(path, saved)})
    _remove_excluded_experts(chosen, parts, config)
    if not chosen.paths:
        raise InputError(f"target_modules leaves nothing of {config.model} to adapt. {_suggestion(parts)}")
    _remove_unloadable(chosen, lm)
    if not chosen.paths:
        raise InputError(f"PEFT would not load an adapter of {config.model} on these layers. Use --train_type full.")
    if parts.routers and not any(is_within(path, parts.routers) for path in chosen.paths):
        chosen.left_out.append("routers")
    if parts.in_mamba:
        chosen.left_out.append("the layers that Mamba's kernels read directly")

    frozen = frozen_towers(lm, config)
    candidates = [path for path, _ in lm.named_modules() if not is_within(path, frozen)]
    # PEFT takes a bare name such as down_proj to mean the experts too, so there each name comes with its parent's.
    module_names = _endings(chosen.modules, candidates, at_least=2 if parts.stacked else 1)
    all_parameters = [name for name, _ in lm.named_parameters()]
    parameter_names = _endings(chosen.parameters, all_parameters, at_least=2)
    shown = dict.fromkeys(re.sub(r"\.\d+\.", ".N.", name) for name in module_names + parameter_names)
    description = f"{title}: {', '.join(shown)}."
    if chosen.left_out:
        description += f" Not adapted: {'; '.join(chosen.left_out)}."
    return Targets(modules=module_names, parameters=parameter_names, description=description)


def _add_all_linear(chosen: _Selection, lm: Any, parts: _Parts) -> None:
    shared = shared_weights(lm)
    chosen.modules += [path for path in parts.linear if parts.modules[path].weight not in shared]
    chosen.parameters += [path for path in parts.stacked if path not in chosen.parameters]
    if not set(parts.linear) <= set(chosen.modules):
        chosen.left_out.append("layers that share their weights")


def _remove_excluded_experts(chosen: _Selection, parts: _Parts, config: Config) -> None:
    experts = {path for path in chosen.paths if path in parts.stacked}
    if config.adapt_experts == "none":
        # Experts that are modules of their own take dropout and DoRA, so only this setting leaves them out.
        experts |= {path for path in chosen.paths if ".experts." in path}
    reason = _why_no_experts(config)
    if reason and experts:
        chosen.remove(experts)
        chosen.left_out.append(f"the routed experts ({reason})")


def _remove_unloadable(chosen: _Selection, lm: Any) -> None:
    lost = lost_on_loading(lm, chosen.modules + [parent_path(path) for path in chosen.parameters])
    if lost:
        chosen.remove(lost | {path for path in chosen.parameters if parent_path(path) in lost})
        chosen.left_out.append(f"{len(lost)} layers whose adapters PEFT would not load, such as {min(lost)}")


def _as_names(lm: Any, parts: _Parts, config: Config) -> list[str]:
    """target_modules, with each regular expression replaced by the paths that it matches."""
    names = []
    for entry in config.target_modules:
        if entry == _PEFT_DEFAULT:
            names += _peft_default(lm, parts, config)
        elif _PATTERN_SIGNS.isdisjoint(entry):
            names.append(entry)
        else:
            names += _matching(parts, entry, config)
    return names


def _peft_default(lm: Any, parts: _Parts, config: Config) -> list[str]:
    names = TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(lm.config.model_type)
    if not names:
        raise InputError(f"PEFT has no default target_modules for {config.model}. {_suggestion(parts)}")
    return [name for name in names if _exists(parts, name)]


def _matching(parts: _Parts, pattern: str, config: Config) -> list[str]:
    try:
        paths = list(filter(re.compile(pattern).fullmatch, parts.linear + parts.stacked))
    except re.error as error:
        raise InputError(f"target_modules: {pattern!r} is no regular expression: {error}.") from None
    if not paths:
        raise InputError(f"target_modules: no layer of {config.model} matches {pattern!r}. {_suggestion(parts)}")
    return paths


def _vision_layers(lm: Any, config: Config) -> list[str]:
    """The linear layers of the parts that train_projector and train_vision_tower add."""
    trained = trained_roles(config)
    roles = vision_roles(lm) if trained else {}
    return [path for path, module in lm.named_modules() if role_of(path, roles) in trained and _is_plain_linear(module)]


def saved_paths(lm: Any, config: Config) -> list[str]:
    """Those of the modules that are trained in full beside an adapter."""
    roles = vision_roles(lm) if config.train_projector else {}
    projector = [path for path, role in roles.items() if role == "projector"]
    has_layers = any(is_within(path, projector) for path in _vision_layers(lm, config))
    return _named_to_save(lm, config) + ([] if has_layers else projector)


def _named_to_save(lm: Any, config: Config) -> list[str]:
    """Those of the modules that modules_to_save names. As in PEFT, a name fits any path that ends with it."""
    if not config.modules_to_save:
        return []
    towers = unused_towers(lm)
    paths = [path for path, module in lm.named_modules() if not is_within(path, towers) and list(module.parameters())]
    for name in config.modules_to_save:
        if not any(path.endswith(name) for path in paths):
            usual = " and ".join(last_name(path) for path in embedding_paths(lm))
            raise InputError(f"modules_to_save: {config.model} has no module named {name!r}. It has {usual}.")
    return [path for path in paths if path.endswith(tuple(config.modules_to_save))]


def _why_no_experts(config: Config) -> str | None:
    if config.adapt_experts == "none":
        return "as asked"
    if config.use_dora:
        return "PEFT has no DoRA for them"
    return "PEFT has no lora_dropout for them" if config.lora_dropout else None


def _named(parts: _Parts, names: list[str], config: Config) -> _Selection:
    """What these names stand for."""
    modules = []
    parameters = []
    for name in names:
        # PEFT would ignore a name that matches nothing, as long as another one matches.
        if not _exists(parts, name):
            raise InputError(f"target_modules: {config.model} has no layer named {name!r}. {_suggestion(parts)}")
        found = [path for path in parts.modules if ends_with(path, name)]
        usable = [path for path in found if path not in parts.in_mamba]
        if found and not usable:
            raise InputError(f"target_modules: Mamba's kernels would skip an adapter on {name}. {_suggestion(parts)}")
        for path in usable:
            module = parts.modules[path]
            if not hasattr(module, "weight"):
                raise InputError(f"target_modules: {name} is a block, and no single layer. {_suggestion(parts)}")
            if path in parts.routers and type(module) is not nn.Linear:
                parameters.append(f"{path}.weight")
            else:
                modules.append(path)
        stacked = _stacked_for(parts, name)
        if stacked and config.adapt_experts != "none":
            _check_both_halves(name, names, stacked[0])
        parameters += stacked
    return _Selection(modules=modules, parameters=list(dict.fromkeys(parameters)))


def _stacked_for(parts: _Parts, name: str) -> list[str]:
    parent, dot, last = name.rpartition(".")
    stored_names = {last, _EXPERT_ALIASES.get(last, last)}
    if any(last in pair for pair in _FUSED_PARTS):
        stored_names.add(_FUSED)
    return [path for path in parts.stacked if any(ends_with(path, parent + dot + name) for name in stored_names)]


def _check_both_halves(name: str, names: list[str], stacked_path: str) -> None:
    given = {last_name(other) for other in names}
    for pair in _FUSED_PARTS:
        if stacked_path.endswith(_FUSED) and last_name(name) in pair and not pair <= given:
            raise InputError(
                f"target_modules: the experts keep {' and '.join(sorted(pair))} in one weight. "
                "Give both, or add --adapt_experts none."
            )


def _exists(parts: _Parts, name: str) -> bool:
    return any(ends_with(path, name) for path in parts.modules) or bool(_stacked_for(parts, name))


def suggest_targets(lm: Any) -> str:
    return _suggestion(_Parts(lm))


def _suggestion(parts: _Parts) -> str:
    # PEFT may have failed after it adapted some layers. Its own modules are not targets.
    paths = [path for path in parts.linear + parts.stacked if ".lora_" not in path]
    names = {last_name(path.removesuffix(".base_layer")) for path in paths}
    return f"Give all-linear, or some of: {', '.join(sorted(names))}."


def _is_plain_linear(module: nn.Module) -> bool:
    """Some subclasses of Linear take other shapes or return more, which an adapter would not follow."""
    if type(module) in (nn.Linear, Conv1D):
        return True
    if not isinstance(module, nn.Linear):
        return False
    weights = {name: weight.to("meta") for name, weight in module.named_parameters()}
    try:
        inputs = weights["weight"].new_empty(1, 3, module.in_features)
        output = torch.func.functional_call(module, weights, (inputs,))
    except Exception:  # It is the model's own code.
        return False
    return isinstance(output, Tensor) and output.shape == (1, 3, module.out_features)


def _endings(chosen: list[str], everything: list[str], at_least: int) -> list[str]:
    """For each chosen path, its shortest end that no other path has."""

    def endings_of(path: str) -> list[str]:
        names = path.split(".")
        return [".".join(names[-count:]) for count in range(min(at_least, len(names)), len(names) + 1)]

    taken = {ending for path in set(everything) - set(chosen) for ending in endings_of(path)}
    shortest = (next((ending for ending in endings_of(path) if ending not in taken), path) for path in chosen)
    return list(dict.fromkeys(shortest))
