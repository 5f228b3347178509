"""Lets the ranks agree on Python values."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist


def from_all_ranks(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def first_problem(problem: str | None) -> str | None:
    """The problem of the lowest rank that has one."""
    return next((found for found in from_all_ranks(problem) if found), None)
