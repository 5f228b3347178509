"""The dotted paths of modules and parameters, such as `model.layers.0.mlp.up_proj`."""

from __future__ import annotations


def parent_path(path: str) -> str:
    return path.rpartition(".")[0]


def last_name(path: str) -> str:
    return path.rpartition(".")[2]


def ends_with(path: str, ending: str) -> bool:
    """In whole names: `mlp.gate_up_proj` does not end with `up_proj`."""
    return f".{path}".endswith(f".{ending}")


def is_within(path: str, parents: list[str]) -> bool:
    """Whether it is one of them, or lies below one."""
    return f"{path}.".startswith(tuple(f"{parent}." for parent in parents))
