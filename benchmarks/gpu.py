"""rayft's model, engine and planner on one GPU, beside a tuned stock loop. It needs no Ray and no download.

Both train LoRA on a random model of Qwen2.5-7B's shape, in micro-batches of 2 x 4,096 tokens, eager and compiled. They
start from the same weights, and must agree on the first step's loss and gradient norm, or the exit status is 1.

    python benchmarks/gpu.py           on the GPU. Without one, it is the same as --tiny
    python benchmarks/gpu.py --tiny    the same steps on the tests' pretend device, on a model too small to measure
"""

import argparse
import gc
import math
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import numpy as np
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from peft.helpers import disable_input_dtype_casting
from support import pretend, shapes
from transformers import AutoModelForCausalLM

from rayft import Config
from rayft.data.examples import MicroBatch, Sequence
from rayft.engine import wrap
from rayft.engine.base import EngineOptions
from rayft.model.loading import make_trainable, recompute_layers
from rayft.model.outline import check_model
from rayft.model.packed_model import PackedModel, decoder_layers
from rayft.plan.accelerators import Hardware, by_name, from_probe
from rayft.plan.choice import choose_plan, resolve
from rayft.plan.flops import Flops
from rayft.trainer.device_checks import agree_on_kernel
from rayft.trainer.dry_run import compile_and_check

TINY = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}
# In 16 bits, two correct kernels differ by rounding. These are relative: for the loss, and for the gradient norm.
TOLERANCES = (2e-3, 2e-2)
WARM_UP_STEPS = 2
PRODUCTS = ("aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm", "aten::baddbmm", "aten::baddbmm_")
# From a step's ids, one row for each example, to its loss and gradient norm.
TrainStep = Callable[[np.ndarray], tuple[float, float]]


class Bench:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.on_gpu = device.type == "cuda"
        self.length, self.batch, self.steps = (4096, 8, 6) if self.on_gpu else (96, 4, 1)
        self.model_config = shapes.config("7B", **{} if self.on_gpu else TINY)
        self.card = by_name("H100")
        if self.on_gpu:
            card = torch.cuda.get_device_properties(0)
            self.card = from_probe(None, "GPU", card.name, card.total_memory, torch.cuda.is_bf16_supported(False))
        config = Config(model="random", global_batch_size=self.batch, micro_batch_tokens=2 * self.length, offload=False)
        self.outline = check_model(config, self.model_config, self.length, [])
        self.plan = choose_plan(config, self.outline.shape, Hardware(self.card, 1), self.length)
        self.config = resolve(config, self.plan)
        self.dtype = getattr(torch, self.plan.torch_dtype)
        self.labels = self.batch * (self.length - 1)

    def base(self, attention: str):
        torch.manual_seed(0)
        with self.device:
            return AutoModelForCausalLM.from_config(self.model_config, dtype=self.dtype, attn_implementation=attention)

    def rayft(self, compiled: bool) -> TrainStep | None:
        kernel = agree_on_kernel(self.card.attention, self.outline.shape.head_sizes, self.device, self.dtype, show)
        print(f"attention: {kernel or 'sdpa'}")
        lm = self.base(self.outline.capabilities.attention)
        if self.plan.recomputed_layers:
            recompute_layers(lm, self.plan.recomputed_layers)
        model = PackedModel(make_trainable(lm, self.config, []).train(), self.outline.capabilities, self.device, kernel)
        engine = wrap(model, "ddp", EngineOptions(self.dtype, False, False, False, 0, 1))
        same_start(model)
        if compiled and not compile_and_check(engine, model, self.config, show):
            return None

        def train_step(rows: np.ndarray) -> tuple[float, float]:
            examples = [Sequence(ids, np.arange(self.length) > 0) for ids in rows]
            batches = [MicroBatch.join(examples[first : first + 2]) for first in range(0, len(rows), 2)]
            loss = engine.accumulate(batches, 1 / self.labels)
            norm = engine.step(1e-4)
            return loss.item() / self.labels, norm

        return train_step

    def stock(self, compiled: bool, examples_at_once: int, checkpointing: bool) -> TrainStep:
        """Tuned: no padding, no mask, adapters under autocast, fused AdamW, and one wait for the device in a step."""
        lm = self.base("sdpa")
        if checkpointing:
            lm.gradient_checkpointing_enable({"use_reentrant": False})
        for layer in decoder_layers(lm) if compiled else ():
            layer.compile()
        lora = LoraConfig(r=self.config.lora_rank, lora_alpha=self.config.lora_alpha, target_modules="all-linear")
        lm = get_peft_model(lm, lora).train()
        trained = same_start(lm)
        optimizer = torch.optim.AdamW(trained, 1e-4, weight_decay=0, fused=True)

        def train_step(rows: np.ndarray) -> tuple[float, float]:
            total = 0
            for ids in torch.from_numpy(rows).long().to(self.device).split(examples_at_once):
                with disable_input_dtype_casting(lm):
                    with torch.autocast(self.device.type, self.dtype):
                        loss = lm(input_ids=ids, labels=ids, use_cache=False, num_items_in_batch=self.labels).loss
                    loss.backward()
                total += loss.detach()
            norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return total.item(), norm.item()

        return train_step

    def measure(self, name: str, make_step: Callable[[], TrainStep | None]) -> tuple[float, tuple[float, float]] | None:
        """Tokens/s, and the first step's figures. None if it cannot run."""
        torch.compiler.reset()
        gc.collect()
        memory = torch.get_device_module(self.device)
        memory.empty_cache()
        rng = np.random.default_rng(0)
        size = (WARM_UP_STEPS + self.steps, self.batch, self.length)
        steps = rng.integers(self.model_config.vocab_size, size=size, dtype=np.int32)
        figures, seconds = [], []
        try:
            train_step = make_step()
            if train_step is None:
                return None
            memory.reset_peak_memory_stats()
            for rows in steps:
                started = time.perf_counter()
                figures.append(train_step(rows))
                memory.synchronize()
                seconds.append(time.perf_counter() - started)
        except torch.OutOfMemoryError:
            print(f"{name}: out of memory")
            return None
        assert np.isfinite(figures).all()
        tokens = self.batch * self.length
        step_seconds = statistics.median(seconds[WARM_UP_STEPS:])
        flops = Flops.of(self.outline.shape, full=False, peak=self.card.teraflops * 1e12 or math.nan)
        used = flops.utilization(tokens, tokens, tokens * self.length // 2, step_seconds)
        peak = memory.max_memory_allocated() / 2**30
        print(f"{name}: {tokens / step_seconds:,.0f} tokens/s, {used:.0%} of FLOPs, peak {peak:.1f} GiB")
        self.profile(train_step, steps[0])
        return tokens / step_seconds, figures[0]

    def profile(self, train_step: TrainStep, rows: np.ndarray) -> None:
        with torch.profiler.profile(record_shapes=True) as profile:
            train_step(rows)
        kinds: Counter[str] = Counter()
        for event in profile.key_averages(group_by_input_shape=True):
            # A kernel is listed twice: by itself, and in the operator that launched it.
            if event.device_type == torch.autograd.DeviceType.CPU:
                microseconds = event.self_device_time_total if self.on_gpu else event.self_cpu_time_total
                kinds[self.kind_of(event.key, event.input_shapes)] += microseconds
        for kind, microseconds in kinds.most_common():
            print(f"  {kind:<18}{microseconds / kinds.total():>5.0%}{microseconds / rows.size:>9.1f} us a token")

    def kind_of(self, name: str, input_shapes: list[list[int]]) -> str:
        sizes = [size for shape in input_shapes for size in shape[-2:] if isinstance(size, int)]
        if name in PRODUCTS:
            return "adapter products" if min(sizes, default=0) <= 3 * self.config.lora_rank else "large products"
        if "attention" in name or "attn" in name:
            return "attention"
        if "softmax" in name or self.model_config.vocab_size in sizes:
            return "cross-entropy"
        return "optimizer" if "adam" in name or "foreach" in name else "elementwise"


def show(notice) -> None:
    print(notice.text)


def same_start(model: torch.nn.Module) -> list[torch.Tensor]:
    """Random values in all adapters: at LoRA's own start, half of the gradients are zero."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    generator = torch.Generator().manual_seed(0)
    for parameter in trained:
        parameter.data.copy_(0.002 * torch.randn(parameter.shape, generator=generator))
    return trained


def compare(bench: Bench) -> bool:
    plan = bench.plan
    print(
        f"plan for the {plan.accelerator}: {plan.recomputed_layers} layers recomputed, "
        f"{plan.memory_bytes['total'] / 2**30:.1f} GiB, an estimated {plan.estimated_tokens_per_second:,} tokens/s"
    )
    ours = [
        bench.measure("rayft, eager", lambda: bench.rayft(compiled=False)),
        bench.measure("rayft, compiled", lambda: bench.rayft(compiled=True)),
    ]
    stock = []
    # The compiler has no code for the pretend device.
    for compiled in (False, True) if bench.on_gpu else (False,):
        for at_once, checkpointing in [(2, False), (1, False), (2, True)]:
            name = f"stock, {'compiled' if compiled else 'eager'}, {at_once} at once{', checkpointed' * checkpointing}"
            stock.append(bench.measure(name, partial(bench.stock, compiled, at_once, checkpointing)))
            if stock[-1]:
                break
    ours = list(filter(None, ours))
    stock = list(filter(None, stock))
    if not ours or not stock:
        return False
    print(f"rayft / stock: {max(ours)[0] / max(stock)[0]:.2f}")
    gaps = np.abs(np.array([figures for _, figures in ours]) / stock[0][1] - 1).max(axis=0)
    print(f"loss within {gaps[0]:.0e}, gradient norm within {gaps[1]:.0e}")
    return bool((gaps <= TOLERANCES).all())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    tiny = parser.parse_args().tiny or not torch.cuda.is_available()
    if tiny:
        print("This is the tiny mode on a pretend device. Its speeds mean nothing.")
    with tempfile.TemporaryDirectory() as folder:
        device = pretend.install() if tiny else torch.device("cuda:0")
        join = pretend.init_process_group if tiny else partial(dist.init_process_group, "gloo")
        join(init_method=f"file://{folder}/store", world_size=1, rank=0)
        agreed = compare(Bench(device))
        dist.destroy_process_group()
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
