"""Stands in for the compiler where a test needs its graphs, and not the minutes that generating code takes."""

import torch


def compile_without_codegen(function):
    return torch.compile(function, dynamic=True, backend="aot_eager")
