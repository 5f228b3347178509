"""Runs rayft's engine at a real model's size, on tensors that have a shape and no values, and counts what it does.

It sees neither DeepSpeed, nor the optimizer's update, nor the allocator. It changes torch's state for good, so it
belongs in a process of its own.
"""

import math
import weakref
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from rayft import Config
from rayft.data.examples import Example, Sequence
from rayft.data.steps import MicroBatch
from rayft.engine import build_engine
from rayft.engine.base import EngineOptions
from rayft.engine.frozen import FrozenModel
from rayft.engine.starting_weights import StartingWeights
from rayft.model.adapters import make_trainable
from rayft.model.groups import sharding_mesh
from rayft.model.loading import recompute_layers
from rayft.model.packed_model import PackedModel
from rayft.objectives import objective_for
from rayft.objectives.base import Context

_CPU = torch.device("cpu")
_PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_")
_FREE = ("_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "detach", "lift_fresh")
_ROW_BY_ROW = ("embedding", "gather", "index", "index_select")


@dataclass
class Work:
    operators: int = 0
    flops: float = 0
    bytes: float = 0
    # If all elementwise operators between two other operators were one kernel.
    fused_bytes: float = 0


def distinct_bytes(tensor):
    """A broadcast dimension is read once."""
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return tensor.element_size() * math.prod(sizes)


class Counter(TorchDispatchMode):
    """The peak of live storages, and the work by kind of operation."""

    def __init__(self, pairs=0, vocab_size=None):
        super().__init__()
        self.pairs = pairs
        self.vocab_size = vocab_size
        self.work = defaultdict(Work)
        self.held = 0
        self.peak = 0
        self._sizes = {}
        self._kernel = 0

    def track(self, storage):
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._free, id(storage))
        self.held += storage.nbytes() - self._sizes.get(id(storage), 0)
        self._sizes[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, self.held)

    def _free(self, key):
        self.held -= self._sizes.pop(key)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # It comes back as operators on its shards.
        result = operator(*args, **(kwargs or {}))
        outputs = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        for output in outputs:
            self.track(output.untyped_storage())
        name = operator.__name__.partition(".")[0]
        if outputs and not operator.is_view and name not in _FREE:
            self._count(name, [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)], outputs)
        return result

    def _count(self, name, inputs, outputs):
        flops = 0
        moved = sum(map(distinct_bytes, outputs * 2 if name in _ROW_BY_ROW else inputs + outputs))
        if name in _PRODUCTS:
            left, right = inputs[-2:]
            flops = 2 * left.numel() * right.shape[-1]
            kind = "adapter products" if min(*left.shape[-2:], right.shape[-1]) <= 64 else "large products"
        elif name.startswith("_varlen_attn"):
            # Two products forward and five backward, for each pair of a query and a key that it sees.
            flops = 2 * (5 if "backward" in name else 2) * self.pairs * inputs[0][0].numel()
            kind = "attention"
        elif any(x.ndim and x.shape[-1] == self.vocab_size for x in inputs + outputs):
            kind = "cross-entropy"
            moved = 2 * distinct_bytes(inputs[-1]) if name == "scatter_add_" else moved
        else:
            kind = "elementwise"
        work = self.work[kind]
        work.operators += 1
        work.flops += flops
        work.bytes += moved
        self._count_fused(work, inputs, outputs, moved if flops or name in _ROW_BY_ROW else None)

    def _count_fused(self, work, inputs, outputs, unfused_bytes):
        """Only a tensor that passes from one kernel to another is written, once, and read, once by each."""
        fuses = unfused_bytes is None
        if not fuses:
            self._kernel += 1
        for tensor in inputs:
            storage = tensor.untyped_storage()
            reads = vars(storage).setdefault("reads", set())
            read = (self._kernel, tensor.storage_offset())
            if getattr(storage, "made_in", None) == self._kernel or read in reads:
                continue
            reads.add(read)
            if fuses:
                work.fused_bytes += distinct_bytes(tensor)
            # Another kernel reads it, so the kernel that made it had to write it.
            writer = vars(storage).pop("unwritten_by", None)
            if writer:
                writer.fused_bytes += storage.nbytes()
        if fuses:
            for tensor in outputs:
                vars(tensor.untyped_storage()).update(made_in=self._kernel, unwritten_by=work)
        else:
            work.fused_bytes += unfused_bytes
            self._kernel += 1


def _give_fake_values(lm):
    made = {}
    for module in lm.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter not in made:
                dtype = torch.float32 if parameter.requires_grad else torch.bfloat16
                made[parameter] = torch.nn.Parameter(torch.empty(parameter.shape, dtype=dtype), parameter.requires_grad)
            setattr(module, name, made[parameter])
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))


def dry_run(model_config, capabilities, candidate):
    """Two micro-batches in bf16, as `candidate` says. Returns the `Counter`, with the second one's work."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=candidate.workers)
    mesh = sharding_mesh(_CPU)  # It needs real tensors.
    build = partial(AutoModelForCausalLM.from_config, dtype=torch.bfloat16, attn_implementation=capabilities.attention)
    with torch.device("meta"):
        lm = build(model_config)
        teacher = build(model_config).requires_grad_(False) if candidate.objective == "distill" else None
        if candidate.recomputed_layers:
            recompute_layers(lm, candidate.recomputed_layers)
        lm = make_trainable(
            lm, Config(model="dry", train_type="full" if candidate.full_finetuning else "lora"), []
        ).train()
    sequence = Sequence(np.zeros(candidate.max_length, np.int32), np.arange(candidate.max_length) > 0)
    example = Example(*[sequence] * candidate.traits.sequences)
    batch = MicroBatch.pack([example] * (candidate.tokens // example.tokens))
    counter = Counter(candidate.tokens * candidate.max_length // 2, model_config.get_text_config().vocab_size)
    resize = torch.UntypedStorage.resize_

    def resize_and_track(storage, size):
        resize(storage, size)
        counter.track(storage)

    with (
        mock.patch.object(torch.UntypedStorage, "resize_", resize_and_track),
        mock.patch("rayft.engine.fsdp.sharding_mesh", return_value=mesh),
        mock.patch("rayft.engine.frozen.sharding_mesh", return_value=mesh),
        # A fake tensor has no values in which to look for the ends of packed examples.
        mock.patch("transformers.masking_utils.find_packed_sequence_indices", return_value=None),
        mock.patch("transformers.masking_utils.is_tracing", return_value=False),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        _give_fake_values(lm)
        kernel = "flash" if candidate.varlen else None
        model = PackedModel(lm, capabilities, _CPU, kernel)
        # The mixture is the form of distillation that takes the most memory.
        beta = {} if candidate.objective == "sft" else {"beta": 0.5}
        objective = objective_for(Config(model="dry", objective=candidate.objective, **beta))
        context = Context()
        options = EngineOptions(
            loss_function=lambda outputs, batch: objective.loss(outputs, batch, context),
            dtype=torch.bfloat16,
            full_finetuning=candidate.full_finetuning,
        )
        engine = build_engine(model, candidate.strategy, options)
        if teacher:
            _give_fake_values(teacher)
            frozen = FrozenModel(
                PackedModel(teacher, capabilities, _CPU, kernel), options, candidate.strategy == "fsdp"
            )
            context = Context(teach=frozen.teach)
        elif candidate.traits.needs:
            with counter:
                reference = StartingWeights(engine)
                context = Context(ref_logprobs=reference.score([batch])[0])
        weights = [*model.parameters(), *(teacher.parameters() if teacher else ())]
        for tensor in [*weights, *tree_leaves(list(engine.optimizer.state.values()))]:
            counter.track((tensor._local_tensor if isinstance(tensor, DTensor) else tensor).untyped_storage())
        with counter:
            for _ in range(2):
                counter.work.clear()
                engine.forward_backward(batch, 1.0, is_last=False)
    return counter
