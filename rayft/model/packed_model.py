"""Runs a language model on a packed micro-batch, and keeps only what the labels need.

Tensor names end in their shape: T tokens, L labels, E hidden size.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from rayft.data.examples import Example
from rayft.data.images.pixels import PixelSupply
from rayft.data.steps import MicroBatch
from rayft.model.architecture import layer_config, output_layer_of, repeated_layers, text_decoder
from rayft.model.capabilities import ModelCapabilities
from rayft.model.cpu_products import use_onednn_if_faster
from rayft.model.cross_entropy import LossHead
from rayft.model.experts import Routing, experts_per_token
from rayft.model.gather import gather_rows
from rayft.model.image_features import ImageEncoder
from rayft.model.image_inputs import RowImages, decoder_inputs
from rayft.model.kernels import VarlenMetadata, to_device
from rayft.model.logits import logit_scale, logit_softcap
from rayft.model.mixers import Mixers
from rayft.model.noise import EmbeddingNoise
from rayft.model.outputs import Outputs, PackedOutputs
from rayft.model.packed_inputs import PackedInputs
from rayft.model.sequence_parallel import SequenceParallelGroup
from rayft.model.vision import use_stock_attention_in_towers


class PackedModel(nn.Module):
    """The module that engines wrap. Every rank runs the same submodules for each micro-batch, labels or none."""

    def __init__(
        self,
        lm: Any,
        capabilities: ModelCapabilities,
        device: torch.device,
        kernel: str | None = None,
        sp_group: SequenceParallelGroup | None = None,
        reports_routing: bool = False,
        pixels: PixelSupply | None = None,
        joins_images_on_cpu: bool = False,
    ) -> None:
        super().__init__()
        self.lm = lm
        self.capabilities = capabilities
        self.device = device
        self.kernel = kernel
        self.sp_group = sp_group
        self.noise: EmbeddingNoise | None = None
        # Set by an engine whose trained weights stay in fp32 while the run computes in 16 bits.
        self.autocast: torch.dtype | None = None
        self.onednn = False
        self._in_eval_mode: list[nn.Module] = []
        # Not the module itself, which would become a second child with the same weights.
        self._call_decoder = text_decoder(lm).__call__
        self.images = None
        if pixels:
            # On a CPU it gains no time, and the rounding would depend on which images are in the cache.
            joins_images = capabilities.joins_images and (device.type != "cpu" or joins_images_on_cpu)
            self.images = ImageEncoder(lm, pixels, device, joins_images)
            if not capabilities.padding_free:
                self._call_decoder = self.images.merger.__call__
            self._set_tower_modes(lm.training)
        self.mixers = Mixers(lm, capabilities.mixers)
        self.router_top_k = experts_per_token(layer_config(lm.config)) if reports_routing else 0
        self.logit_scale = logit_scale(lm.config.get_text_config()) ** capabilities.logit_scale_power
        softcap = logit_softcap(lm.config.get_text_config())
        self.head = LossHead(output_layer_of(lm), softcap) if capabilities.chunked_loss else None

    def keep_in_eval_mode(self, modules: list[nn.Module]) -> None:
        """Only these themselves, and not their children."""
        self._in_eval_mode = modules
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._in_eval_mode:
            module.training = False
        self._set_tower_modes(mode)
        return self

    def _set_tower_modes(self, training: bool) -> None:
        """A frozen tower stays in eval mode, so that it gives an image the same features every time."""
        if not self.images:
            return
        for tower in self.images.modules:
            is_trained = any(parameter.requires_grad for parameter in tower.parameters())
            tower.train(training and is_trained)

    def choose_cpu_products(self) -> None:
        self.onednn = use_onednn_if_faster(self.lm)
        if self.head:
            self.head.onednn = self.onednn

    def forward(self, batch: MicroBatch | None, function: Callable[..., Any]) -> Any:
        """The loss is taken in here, since a sharded engine gathers the output layer only for this call.

        With a batch, `function` is a `LossFunction`. Without one it gets no arguments, and runs the model by itself.
        """
        with self.autocasting():
            if batch is None:
                return function()
            with self._noisy_embeddings(batch), self._gradients_for_vision():
                return function(self.outputs(batch), batch)

    def autocasting(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.autocast) if self.autocast else nullcontext()

    def _noisy_embeddings(self, batch: MicroBatch) -> AbstractContextManager[None]:
        if not self.noise or not self.training or not torch.is_grad_enabled():
            return nullcontext()
        return self.noise.added_to(self.lm.get_input_embeddings(), batch, self.sp_group.rank if self.sp_group else 0)

    def _gradients_for_vision(self) -> AbstractContextManager[Any]:
        """Adds a zero to the embeddings, which gives each trained weight a gradient also where there is no image.

        Made before all else, it comes last in the backward pass. So all ranks reduce the same gradients, in one order.
        """
        if not self.images or self.images.is_frozen or not torch.is_grad_enabled():
            return nullcontext()
        trained = [parameter for parameter in self.images.parameters() if parameter.requires_grad]
        zero = torch.cat([parameter.flatten()[:0].float() for parameter in trained]).sum()
        return self.lm.get_input_embeddings().register_forward_hook(lambda _module, _inputs, output: output + zero)

    def outputs(self, batch: MicroBatch) -> Outputs:
        inputs = PackedInputs.of(batch)
        if self.sp_group:
            inputs = inputs.sliced(self.sp_group.rank, self.sp_group.size)
        routing = None
        if self.capabilities.padding_free or len(batch.lengths) == 1:
            result, at_labels = self._run_row(inputs, batch)
            routing = self._routing(result, inputs) if self.router_top_k else None
        else:
            at_labels = self._run_each_sequence(batch)
        return PackedOutputs(
            batch=batch,
            at_labels=at_labels,
            head=self.head,
            targets_L=self._tensor(inputs.targets),
            sp_group=self.sp_group,
            own_labels=inputs.own_labels,
            routing=routing,
        )

    def _run_row(self, inputs: PackedInputs, batch: MicroBatch) -> tuple[Any, Tensor]:
        arguments: dict[str, Any] = {"input_ids": self._tensor(inputs.input_ids)[None], "use_cache": False}
        if self.capabilities.padding_free:
            arguments["position_ids"] = self._tensor(inputs.position_ids)[None]
            arguments["varlen"] = self._varlen_metadata(inputs)
            self.mixers.set_lengths(inputs.query_lengths, self.device)
        if self.router_top_k:
            arguments["output_router_logits"] = True
        parts: list[RowImages] = []
        if self.images and self.capabilities.padding_free:
            parts = self._row_images(self.images, inputs, batch)
        elif self.images and batch.images[0]:
            arguments |= self.images.stock_inputs(batch.sequences()[0])
        # Indices come from the host: with a boolean mask, the host would wait for the device.
        indices_L = self._tensor(inputs.predictor_indices)
        return self._run(arguments, indices_L, self._image_inputs(inputs.input_ids, inputs.position_ids, parts))

    @staticmethod
    def _row_images(encoder: ImageEncoder, inputs: PackedInputs, batch: MicroBatch) -> list[RowImages]:
        bounds = pairwise([0, *inputs.ends.tolist()])
        places = zip(batch.images, bounds, strict=True)
        present = [(images, slice(start, stop)) for images, (start, stop) in places if images and start < stop]
        features = encoder.encode(images for images, _ in present)
        return [RowImages(images, features[images.key], tokens) for images, tokens in present]

    def _image_inputs(self, input_ids: np.ndarray, offsets: np.ndarray, parts: list[RowImages]) -> dict[str, Any]:
        return decoder_inputs(self.lm.get_input_embeddings(), input_ids, offsets, parts, self.device) if parts else {}

    def _run_each_sequence(self, batch: MicroBatch) -> Tensor:
        """In one row, stock attention would let the sides of a pair see each other."""
        assert len(batch.example_sizes) <= 1, "sharded ranks must make the same number of passes"
        alone = [MicroBatch.pack([Example(sequence)]) for sequence in batch.sequences()]
        return torch.cat([self._run_row(PackedInputs.of(one), one)[1] for one in alone])

    def next_token_logits(
        self,
        input_ids: list[int],
        position_ids: list[int],
        indices: list[int],
        attend: Callable[..., Tensor],
        images: list[RowImages],
    ) -> Tensor:
        """In fp32, after the tokens at `indices` of a packed row. `attend` takes the place of attention."""
        arguments = {
            "input_ids": self._tensor(np.array(input_ids))[None],
            "position_ids": self._tensor(np.array(position_ids))[None],
            "varlen": VarlenMetadata([len(input_ids)], self.device, attend_with_cache=attend),
            "use_cache": False,
        }
        image_inputs = self._image_inputs(np.array(input_ids), np.array(position_ids), images)
        _, states = self._run(arguments, self._tensor(np.array(indices)), image_inputs)
        return self.head(states, None) if self.head else states.float()

    @contextmanager
    def as_stock_model(self, attention: str) -> Iterator[Any]:
        """The language model, with one of transformers' own kinds of attention, and without packing."""
        self.mixers.set_lengths([], self.device)
        self._set_attention(attention)
        try:
            yield self.lm
        finally:
            self._set_attention(self.capabilities.attention)

    def _set_attention(self, attention: str) -> None:
        self.lm.set_attn_implementation(attention)
        if self.images:
            use_stock_attention_in_towers(self.lm)

    def _run(self, arguments: dict[str, Any], indices_L: Tensor, image_inputs: dict[str, Any]) -> tuple[Any, Tensor]:
        """The model's result, and at these tokens the input of `head`, or the logits if there is no head."""
        if image_inputs:
            # The embeddings take their place, and a model may have none for an image's token.
            arguments = arguments | {"input_ids": None if self.head else torch.zeros_like(arguments["input_ids"])}
        if not self.head:
            with self.images.giving_decoder(image_inputs) if self.images and image_inputs else nullcontext():
                result = self.lm(**arguments)
            return result, result.logits[0, indices_L]
        result = self._call_decoder(**arguments | image_inputs)
        hidden_LE = gather_rows(result[0][0], indices_L)
        if self.logit_scale != 1:
            hidden_LE = hidden_LE * self.logit_scale
        return result, hidden_LE

    def _routing(self, result: Any, inputs: PackedInputs) -> Routing:
        return Routing(
            logits=result.router_logits,
            top_k=self.router_top_k,
            tokens=self._tensor(inputs.token_indices),
            sequences=self._tensor(inputs.token_sequences),
        )

    def _varlen_metadata(self, inputs: PackedInputs) -> VarlenMetadata:
        return VarlenMetadata(
            lengths=inputs.query_lengths,
            device=self.device,
            kernel=self.kernel,
            key_lengths=inputs.key_lengths,
            key_indices=None if inputs.key_indices is None else self._tensor(inputs.key_indices),
            sp_group=self.sp_group,
        )

    def _tensor(self, values: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(values.astype(np.int64)), self.device)


def decoder_layers(lm: Any) -> list[Any]:
    """The repeated blocks, which are sharded one by one."""
    return repeated_layers(lm, text_decoder(lm))
