"""rayft's model, engine and planner on one GPU, beside a stock transformers loop. It needs no Ray and no download.

The model has the shape of Qwen2.5-7B, with random weights. In bf16 and fp16, the fast path's loss and gradients are
checked against the stock model's. Then both train LoRA on examples of 4,096 tokens. A failed check is exit status 1.

    PYTHONPATH=. python benchmarks/gpu.py           with torch, transformers, PEFT, Arrow and pydantic installed
    PYTHONPATH=. python benchmarks/gpu.py --tiny    the same steps on the CPU, on a model too small to measure
"""

import argparse
import gc
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Qwen2Config

from rayft import Config
from rayft.data.examples import Batch, Cursor, Example, MicroBatch, Tally
from rayft.data.steps import Step
from rayft.engine import wrap
from rayft.engine.base import EngineOptions
from rayft.loop.device import agree_on_kernel, agree_on_sharing
from rayft.model.loading import make_trainable, outline_model
from rayft.model.loss import LossModel, Route, decoder_layers
from rayft.model.probe import choose_route
from rayft.plan.accelerators import CPU, Hardware, from_probe
from rayft.plan.choice import choose_plan, dealer_for
from rayft.plan.flops import Flops
from rayft.plan.shape import Shape

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
QWEN_7B = dict(zip(SIZES, (152_064, 3584, 18_944, 28, 28), strict=True)) | {"num_key_value_heads": 4}
TINY = dict(zip(SIZES, (512, 64, 128, 2, 4), strict=True)) | {"num_key_value_heads": 2}
# In 16 bits, two correct kernels differ by rounding. These are relative: for the loss, the gradient and its norm.
TOLERANCES = (2e-3, 0.1, 2e-2)
WARM_UP_STEPS = 2


class Bench:
    def __init__(self, tiny: bool) -> None:
        self.device = torch.device("cpu" if tiny else "cuda:0")
        self.length, self.batch, self.steps = (64, 4, 2) if tiny else (4096, 8, 6)
        self.model_config = Qwen2Config(**TINY if tiny else QWEN_7B)
        # A nominal peak, so that the tiny mode counts FLOPs too.
        self.card, self.rng = replace(CPU, teraflops=0.1), np.random.default_rng(0)
        if not tiny:
            card = torch.cuda.get_device_properties(0)
            self.card = from_probe(None, "GPU", card.name, card.total_memory, torch.cuda.is_bf16_supported(False))
        self.dtypes = [torch.bfloat16] * (tiny or self.card.bf16) + [torch.float16]
        self.config = Config(model="random", global_batch_size=self.batch, torch_dtype=str(self.dtypes[0])[6:])
        route = choose_route(self.model_config, self.length)
        assert route.flat and route.chunked_loss, route.notes
        outline = outline_model(self.model_config, self.config, [])
        shape = Shape.of(outline, decoder_layers(outline), self.config.lora_rank, False, False, False)
        self.shape = replace(shape, separable=route.separable)
        self.plan = choose_plan(self.config, self.shape, Hardware(self.card, 1, 1 << 36), self.length, False)

    def examples(self, *lengths: int) -> list[Example]:
        vocabulary = self.model_config.vocab_size
        return [Example(self.rng.integers(vocabulary, size=n, dtype=np.int32), np.arange(n) > 0) for n in lengths]

    def base(self, dtype: torch.dtype, attention: str, checkpointing: bool):
        gc.collect()
        torch.manual_seed(0)
        with self.device:
            lm = AutoModelForCausalLM.from_config(self.model_config, dtype=dtype, attn_implementation=attention)
        if checkpointing:
            lm.gradient_checkpointing_enable({"use_reentrant": False})
        return lm

    def engine(self, dtype: torch.dtype):
        kernel = agree_on_kernel(self.card.attention, self.shape.head_size, self.device, dtype, print)
        base = self.base(dtype, Route().attention, self.plan.gradient_checkpointing)
        lm = make_trainable(base, self.config, []).train()
        return wrap(LossModel(lm, Route(), self.device, kernel), "ddp", EngineOptions(dtype, False, False, False, 0, 1))

    def stock_backward(self, lm, dtype: torch.dtype, example: Example, scale: float) -> torch.Tensor:
        ids = torch.from_numpy(example.ids).long().to(self.device)[None]
        with torch.autocast(self.device.type, dtype):
            loss = lm(input_ids=ids, labels=ids, use_cache=False).loss * (ids.numel() - 1)
        (loss * scale).backward()
        return loss.detach()

    def check(self, dtype: torch.dtype) -> bool:
        engine, common = self.engine(dtype), self.length // 16
        model, examples = engine.module, self.examples(*(self.length // part for part in (4, 7, 5)))
        for example in examples:
            example.ids[:common] = examples[0].ids[:common]
        trained = [p for p in model.parameters() if p.requires_grad]
        for parameter in trained:
            torch.nn.init.normal_(parameter, std=0.002)  # At LoRA's start, half of the gradients are zero.

        def figures(loss: torch.Tensor) -> tuple[torch.Tensor, ...]:
            gradient = torch.cat([p.grad.flatten() for p in trained])
            model.zero_grad()
            return loss, gradient, gradient.norm()

        rows = {"flat": None}
        if agree_on_sharing(model.kernel, self.shape.head_size, self.device, dtype, print):
            rows["shared prefixes"] = [0, common, common]
        got = {name: figures(engine.backward(MicroBatch.join(examples, row), 1, True)) for name, row in rows.items()}
        model.lm.set_attn_implementation("sdpa")
        for module in model.modules():
            getattr(module, "lora_variant", {}).clear()
        wanted = figures(sum(self.stock_backward(model.lm, dtype, example, 1) for example in examples))
        agreed = True
        for name, values in got.items():
            gaps = [((ours - stock).norm() / stock.norm()).item() for ours, stock in zip(values, wanted, strict=True)]
            print(f"{dtype}, {model.kernel or 'sdpa'}, {name}: loss within {gaps[0]:.0e}, gradient {gaps[1]:.0e}")
            agreed &= all(gap <= most for gap, most in zip(gaps, TOLERANCES, strict=True))
        return agreed

    def time(self, name: str, train_step: Callable[[list[Example]], float]) -> float:
        """`train_step` returns the gradient norm, and so waits for the device."""
        on_gpu, seconds = self.device.type == "cuda", []
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        for _ in range(WARM_UP_STEPS + self.steps):
            examples, started = self.examples(*[self.length] * self.batch), time.perf_counter()
            assert np.isfinite(train_step(examples))
            if on_gpu:
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - started)
        tokens, step_seconds = self.length * self.batch, float(np.median(seconds[WARM_UP_STEPS:]))
        parts = [f"{tokens / step_seconds:,.0f} tokens/s"]
        if self.card.teraflops:
            flops = Flops.of(self.shape, self.card, full=False)
            parts.append(f"{flops.utilization(tokens, tokens, tokens * self.length // 2, step_seconds):.0%} of FLOPs")
        if on_gpu:
            parts.append(f"peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")
        print(f"{name}: {', '.join(parts)}")
        return tokens / step_seconds

    def time_rayft(self) -> float:
        engine, dealer = self.engine(self.dtypes[0]), dealer_for(self.plan, True, 1)

        def train_step(examples: list[Example]) -> float:
            step = Step(batch=Batch(Cursor(), len(examples), 0, 0, False), examples=examples, tally=Tally())
            engine.accumulate(dealer.deal(step)[0].micro_batches, 1 / (self.length * self.batch))
            return engine.step(1e-4)

        return self.time("rayft", train_step)

    def time_stock(self, checkpointing: bool) -> float:
        lora = LoraConfig(r=self.config.lora_rank, lora_alpha=self.config.lora_alpha, target_modules="all-linear")
        lm = get_peft_model(self.base(self.dtypes[0], "sdpa", checkpointing), lora).train()
        trained = [p for p in lm.parameters() if p.requires_grad]
        optimizer = torch.optim.AdamW(trained, 1e-4, weight_decay=0, fused=True)

        def train_step(examples: list[Example]) -> float:
            for example in examples:
                self.stock_backward(lm, self.dtypes[0], example, 1 / (self.length * self.batch))
            norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return norm.item()

        return self.time("stock" + ", checkpointed" * checkpointing, train_step)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    if not ((tiny := parser.parse_args().tiny) or torch.cuda.is_available()):
        parser.error("there is no GPU; --tiny runs on the CPU")
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", f"file://{folder}/store", world_size=1, rank=0)
        bench = Bench(tiny)
        plan, agreed = bench.plan, [bench.check(dtype) for dtype in bench.dtypes]
        size = f"micro-batches of {plan.micro_batch_tokens:,} tokens{', checkpointed' * plan.gradient_checkpointing}"
        print(f"plan for the {plan.accelerator}: {size}, {plan.memory_bytes['total'] / 2**30:.1f} GiB")
        ours = bench.time_rayft()
        for checkpointing in (False, True):
            try:
                print(f"rayft / stock: {ours / bench.time_stock(checkpointing):.2f}")
                break
            except torch.OutOfMemoryError:
                print(f"stock{', checkpointed' * checkpointing}: out of memory")
        dist.destroy_process_group()
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
