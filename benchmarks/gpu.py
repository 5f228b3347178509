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
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import numpy as np
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from peft.helpers import disable_input_dtype_casting
from support import pretend, shapes
from transformers import AutoModelForCausalLM

from rayft import Config
from rayft.data.examples import Example, Sequence
from rayft.data.steps import MicroBatch
from rayft.engine import build_engine
from rayft.engine.base import EngineOptions, add_up
from rayft.model.adapters import make_trainable
from rayft.model.loading import recompute_layers
from rayft.model.outline import check_model
from rayft.model.packed_model import PackedModel, decoder_layers
from rayft.objectives import Supervised
from rayft.plan.accelerators import Hardware, by_name, from_probe
from rayft.plan.choice import choose_plan, resolve
from rayft.plan.flops import Flops
from rayft.trainer.device_checks import agree_on_kernel
from rayft.trainer.dry_run import compile_and_check

TINY = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}
# In 16 bits, two correct kernels differ by rounding. These are relative.
LOSS_TOLERANCE = 2e-3
GRAD_NORM_TOLERANCE = 2e-2
EXAMPLES_PER_MICRO_BATCH = 2
LEARNING_RATE = 1e-4
WARM_UP_STEPS = 2
PRODUCTS = ("aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm", "aten::baddbmm", "aten::baddbmm_")
# From a step's ids, one row for each example, to its loss and gradient norm.
TrainStep = Callable[[np.ndarray], tuple[float, float]]


class Result(NamedTuple):
    tokens_per_second: float
    # Of the first step.
    loss: float
    grad_norm: float


class Bench:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.on_gpu = device.type == "cuda"
        if self.on_gpu:
            self.length = 4096
            self.batch_size = 8
            self.timed_steps = 6
            self.model_config = shapes.config("7B")
            gpu = torch.cuda.get_device_properties(0)
            self.accelerator = from_probe(None, "GPU", gpu.name, gpu.total_memory, torch.cuda.is_bf16_supported(False))
        else:
            self.length = 96
            self.batch_size = 4
            self.timed_steps = 1
            self.model_config = shapes.config("7B", **TINY)
            self.accelerator = by_name("H100")
        config = Config(
            model="random",
            global_batch_size=self.batch_size,
            micro_batch_tokens=EXAMPLES_PER_MICRO_BATCH * self.length,
            offload=False,
        )
        self.outline = check_model(config, self.model_config, self.length, [])
        self.plan = choose_plan(config, self.outline.shape, Hardware(self.accelerator, count=1), self.length)
        self.config = resolve(config, self.plan)
        self.dtype = getattr(torch, self.plan.torch_dtype)
        self.labels = self.batch_size * (self.length - 1)

    def base(self, attention: str):
        torch.manual_seed(0)
        with self.device:
            return AutoModelForCausalLM.from_config(self.model_config, dtype=self.dtype, attn_implementation=attention)

    def rayft(self, compiled: bool) -> TrainStep | None:
        kernel = agree_on_kernel(
            self.accelerator.attention, self.outline.shape.head_sizes, self.device, self.dtype, show
        )
        print(f"attention: {kernel or 'sdpa'}")
        lm = self.base(self.outline.capabilities.attention)
        if self.plan.recomputed_layers:
            recompute_layers(lm, self.plan.recomputed_layers)
        model = PackedModel(make_trainable(lm, self.config, []).train(), self.outline.capabilities, self.device, kernel)
        engine = build_engine(model, "ddp", EngineOptions(loss_function=Supervised().loss, dtype=self.dtype))
        randomize_adapters(model)
        if compiled and not compile_and_check(engine, model, self.config, show):
            return None

        def train_step(rows: np.ndarray) -> tuple[float, float]:
            examples = [Example(Sequence(ids, np.arange(self.length) > 0)) for ids in rows]
            sums = []
            for start in range(0, len(examples), EXAMPLES_PER_MICRO_BATCH):
                end = start + EXAMPLES_PER_MICRO_BATCH
                batch = MicroBatch.pack(examples[start:end])
                sums.append(engine.forward_backward(batch, 1 / self.labels, is_last=end >= len(examples)))
            grad_norm = engine.optimizer_step(LEARNING_RATE)
            return add_up(sums)["loss"].item() / self.labels, grad_norm

        return train_step

    def stock(self, compiled: bool, examples_at_once: int, checkpointing: bool) -> TrainStep:
        """Tuned: no padding, no mask, adapters under autocast, fused AdamW, and one wait for the device in a step."""
        lm = self.base("sdpa")
        if checkpointing:
            lm.gradient_checkpointing_enable({"use_reentrant": False})
        if compiled:
            for layer in decoder_layers(lm):
                layer.compile()
        lora = LoraConfig(r=self.config.lora_rank, lora_alpha=self.config.lora_alpha, target_modules="all-linear")
        lm = get_peft_model(lm, lora).train()
        trainable = randomize_adapters(lm)
        optimizer = torch.optim.AdamW(trainable, LEARNING_RATE, weight_decay=0, fused=True)

        def train_step(rows: np.ndarray) -> tuple[float, float]:
            total = 0
            for ids in torch.from_numpy(rows).long().to(self.device).split(examples_at_once):
                with disable_input_dtype_casting(lm):
                    with torch.autocast(self.device.type, self.dtype):
                        loss = lm(input_ids=ids, labels=ids, use_cache=False, num_items_in_batch=self.labels).loss
                    loss.backward()
                total += loss.detach()
            norm = torch.nn.utils.clip_grad_norm_(trainable, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return total.item(), norm.item()

        return train_step

    def measure(self, name: str, make_step: Callable[[], TrainStep | None]) -> Result | None:
        """None if it cannot run."""
        torch.compiler.reset()
        gc.collect()
        memory = torch.get_device_module(self.device)
        memory.empty_cache()
        rng = np.random.default_rng(0)
        size = (WARM_UP_STEPS + self.timed_steps, self.batch_size, self.length)
        steps = rng.integers(self.model_config.vocab_size, size=size, dtype=np.int32)
        figures = []
        seconds = []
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
        tokens = self.batch_size * self.length
        step_seconds = statistics.median(seconds[WARM_UP_STEPS:])
        flops = Flops.of(self.outline.shape, full=False, peak=self.accelerator.teraflops * 1e12 or math.nan)
        used = flops.utilization(tokens, tokens, tokens * self.length // 2, step_seconds)
        peak = memory.max_memory_allocated() / 2**30
        print(f"{name}: {tokens / step_seconds:,.0f} tokens/s, {used:.0%} of FLOPs, peak {peak:.1f} GiB")
        self.profile(train_step, steps[0])
        loss, grad_norm = figures[0]
        return Result(tokens_per_second=tokens / step_seconds, loss=loss, grad_norm=grad_norm)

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


def randomize_adapters(model: torch.nn.Module) -> list[torch.Tensor]:
    """Random values in all adapters: at LoRA's own start, half of the gradients are zero."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    generator = torch.Generator().manual_seed(0)
    for parameter in trainable:
        parameter.data.copy_(0.002 * torch.randn(parameter.shape, generator=generator))
    return trainable


def compare(bench: Bench) -> bool:
    plan = bench.plan
    print(
        f"plan for the {plan.accelerator}: {plan.recomputed_layers} layers recomputed, "
        f"{plan.memory_bytes['total'] / 2**30:.1f} GiB, an estimated {plan.estimated_tokens_per_second:,} tokens/s"
    )
    eager = bench.measure("rayft, eager", partial(bench.rayft, compiled=False))
    compiled = bench.measure("rayft, compiled", partial(bench.rayft, compiled=True))
    stock_eager = measure_stock(bench, compiled=False)
    # The compiler has no code for the pretend device.
    stock_compiled = measure_stock(bench, compiled=True) if bench.on_gpu else None
    ours = [result for result in (eager, compiled) if result]
    stock = [result for result in (stock_eager, stock_compiled) if result]
    if not ours or not stock:
        return False
    print(f"rayft / stock: {max(ours).tokens_per_second / max(stock).tokens_per_second:.2f}")
    return agree(ours, stock[0])


def measure_stock(bench: Bench, compiled: bool) -> Result | None:
    """With the fastest settings that do not run out of memory."""
    mode = "compiled" if compiled else "eager"
    for examples_at_once, checkpointing in [(2, False), (1, False), (2, True)]:
        name = f"stock, {mode}, {examples_at_once} at once"
        if checkpointing:
            name += ", checkpointed"
        result = bench.measure(name, partial(bench.stock, compiled, examples_at_once, checkpointing))
        if result:
            return result
    return None


def agree(ours: list[Result], stock: Result) -> bool:
    loss_gap = max(abs(result.loss / stock.loss - 1) for result in ours)
    grad_norm_gap = max(abs(result.grad_norm / stock.grad_norm - 1) for result in ours)
    print(f"loss within {loss_gap:.0e}, gradient norm within {grad_norm_gap:.0e}")
    return loss_gap <= LOSS_TOLERANCE and grad_norm_gap <= GRAD_NORM_TOLERANCE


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
