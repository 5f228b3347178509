"""Reads the files of an MXFP4 or FP8 release as plain tensors, one at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from itertools import product

import torch
from torch import Tensor

from rayft.errors import InputError
from rayft.model.stored_quantization import StoredQuantization

_FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
# Two 4-bit values in each byte. gpt-oss stores the bytes unsigned, and the experts of DeepSeek-V4 signed.
_PACKED_DTYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
# The values of the codes 0 to 7 in E2M1. The fourth bit is the sign.
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP4_BLOCK = (1, 32)
# A scale of one byte is a power of two, with this added to its exponent.
_EXPONENT_BIAS = 127
# Servers quantize activations and the KV cache with these. Training does not.
_SERVING_SCALES = ("activation_scale", ".input_scale", ".qscale_act", ".k_scale", ".v_scale", ".kv_scale")


class DequantizedTensors(Mapping[str, Tensor]):
    """The tensors that the release would hold if it were not quantized. Each is computed when it is asked for."""

    def __init__(self, stored: dict[str, Tensor], quantization: StoredQuantization, dtype: torch.dtype) -> None:
        """`stored` has the tensors of all files, since a weight and its scales may lie in different ones."""
        self._stored = stored
        self._quantization = quantization
        self._dtype = dtype
        self._scale_names: dict[str, str] = {}
        for name in stored:
            scale_name = _find_scale(name, stored)
            if scale_name:
                self._scale_names[name] = scale_name
        scales = set(self._scale_names.values())
        # From the name in an unquantized model to the name in the files.
        self._stored_names = {
            name.removesuffix("_blocks") if name in self._scale_names else name: name
            for name in stored
            if name not in scales and not name.endswith(_SERVING_SCALES)
        }

    def __len__(self) -> int:
        return len(self._stored_names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored_names)

    def __contains__(self, name: object) -> bool:
        return name in self._stored_names

    def __getitem__(self, name: str) -> Tensor:
        stored_name = self._stored_names[name]
        values = self._stored[stored_name]
        if stored_name not in self._scale_names:
            return values
        scales = self._stored[self._scale_names[stored_name]]
        if values.dtype in _FP8_DTYPES:
            return _dequantize(name, values, scales, self._quantization.block_sizes, self._dtype)
        if stored_name == name:
            return _dequantize(name, values, scales, (_FP4_BLOCK,), self._dtype)
        # gpt-oss stores (expert, output, block, byte), and its model wants (expert, input, output).
        return _dequantize(name, values.flatten(-2), scales, (_FP4_BLOCK,), self._dtype, transpose=True)

    def total_bytes(self) -> int:
        total = 0
        for name in self._stored_names.values():
            values = self._stored[name]
            if name in self._scale_names:
                total += values.numel() * _values_per_byte(values) * self._dtype.itemsize
            else:
                total += values.nbytes
        return total


def _find_scale(name: str, stored: dict[str, Tensor]) -> str | None:
    """The name of the scales of a quantized tensor. None for any other tensor."""
    dtype = stored[name].dtype
    if dtype not in (*_FP8_DTYPES, *_PACKED_DTYPES):
        return None
    is_blocks = name.endswith("_blocks")
    candidates = [name.removesuffix("_blocks") + "_scales"] if is_blocks else [f"{name}_scale_inv", f"{name}_scale"]
    if name.endswith(".weight"):
        module = name.removesuffix(".weight")
        candidates += [f"{module}.scale", f"{module}.qscale_weight"]
    for candidate in candidates:
        if candidate in stored:
            return candidate
    # Other bytes may be scales, or a model's own tables.
    if dtype in _FP8_DTYPES or is_blocks or name.endswith(".weight"):
        raise InputError(f"{name} is quantized, and no file holds its scales, {candidates[0]}. Get the model again.")
    return None


def _dequantize(
    name: str,
    values: Tensor,
    scales: Tensor,
    block_sizes: tuple[tuple[int, int], ...],
    dtype: torch.dtype,
    transpose: bool = False,
) -> Tensor:
    """Values times scales. It works on one matrix at a time, so that a stack of experts is never whole in fp32."""
    shape = (*values.shape[:-1], values.shape[-1] * _values_per_byte(values))
    # One scale for the tensor, or one for each expert or row, comes with fewer dimensions than the values.
    scales = scales.reshape(*scales.shape, *[1] * (len(shape) - scales.ndim))
    block = _fitting_block(shape, scales.shape, block_sizes)
    if not block:
        raise InputError(
            f"The scales of {name} have the shape {tuple(scales.shape)}, which does not fit its shape {shape} and "
            "the block size in config.json. Get the model again, or give the model that it was made from."
        )
    *stack, rows, columns = shape
    scales = scales.expand(*stack, -1, -1)
    result = torch.empty((*stack, columns, rows) if transpose else shape, dtype=dtype)
    for index in product(*map(range, stack)):
        matrix = _decode_values(values[index])
        # The last block of a row or a column may be short, so the repeated scales are cut.
        factors = _decode_scales(scales[index]).repeat_interleave(block[0], dim=0)[:rows]
        matrix *= factors.repeat_interleave(block[1], dim=1)[:, :columns]
        result[index] = matrix.T if transpose else matrix
    return result


def _fitting_block(
    shape: tuple[int, ...], scales_shape: tuple[int, ...], block_sizes: tuple[tuple[int, int], ...]
) -> tuple[int, int] | None:
    """The rows and columns that share a scale: the whole matrix, one row, or a block that the config names."""
    if len(shape) < 2 or len(scales_shape) != len(shape):
        return None
    *stack, rows, columns = shape
    if any(count not in (1, size) for count, size in zip(scales_shape[:-2], stack, strict=True)):
        return None
    for block_rows, block_columns in ((rows, columns), (1, columns), *block_sizes):
        if scales_shape[-2:] == (math.ceil(rows / block_rows), math.ceil(columns / block_columns)):
            return block_rows, block_columns
    return None


def _values_per_byte(values: Tensor) -> int:
    return 2 if values.dtype in _PACKED_DTYPES else 1


def _decode_values(values: Tensor) -> Tensor:
    if values.dtype in _FP8_DTYPES:
        return values.float()
    magnitudes = torch.tensor(_FP4_MAGNITUDES)
    value_of_code = torch.cat([magnitudes, -magnitudes])
    every_byte = torch.arange(256)
    # The low four bits come first.
    pair_of_byte = torch.stack([value_of_code[every_byte % 16], value_of_code[every_byte // 16]], dim=1)
    return pair_of_byte[values.view(torch.uint8).int()].flatten(-2)


def _decode_scales(scales: Tensor) -> Tensor:
    if scales.dtype == torch.uint8:
        return torch.exp2(scales.float() - _EXPONENT_BIAS)
    return scales.float()
