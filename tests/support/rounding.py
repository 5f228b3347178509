"""The model that a run with `quant_bits` computes with, for the plain loop."""

import shutil

import torch
from bitsandbytes.functional import dequantize_4bit, int8_vectorwise_dequant, int8_vectorwise_quant, quantize_4bit

from support import plain


def _rounded(weight, bits):
    if bits == 8:
        values, scales, _ = int8_vectorwise_quant(weight)
        return int8_vectorwise_dequant(values, scales)
    packed = quantize_4bit(weight, blocksize=64, quant_type="nf4", compress_statistics=True)
    return dequantize_4bit(*packed).view_as(weight)


def save_rounded(model, folder, bits):
    shutil.copytree(model, folder)
    rounded = plain.load(folder)
    for layer in rounded.get_decoder().layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = _rounded(layer.weight.data, bits)
    rounded.save_pretrained(folder)
    return folder
