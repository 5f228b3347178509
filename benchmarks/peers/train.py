"""One run of TRL or ms-swift for compare.py, inside that tool's own environment. It imports nothing of rayft."""

import json
import os
import socket
import sys
import time

ORDER = json.loads(sys.argv[1])
RESULT = {"tokenizing_seconds": 0.0, "steps": []}


def train_with_trl() -> None:
    from datasets import load_dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    watch()
    settings = dict(ORDER["settings"])
    rows = load_dataset("json", data_files=ORDER["rows"], split="train", streaming=settings.pop("streaming", False))
    if ORDER["in_order"]:
        settings["train_sampling_strategy"] = "sequential"
    arguments = SFTConfig("out", model_init_kwargs={"dtype": "float32"}, bf16=False, **common(), **settings)
    lora = LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    SFTTrainer(ORDER["model"], arguments, train_dataset=rows, peft_config=lora).train()


def train_with_swift() -> None:
    from swift.pipelines import sft_main

    watch()
    settings = common() | {"model": ORDER["model"], "dataset": ORDER["rows"], "output_dir": "out"}
    settings |= {"model_type": "llama", "template": "chatml", "system": ORDER["system"], "check_model": False}
    settings |= {"torch_dtype": "float32", "fp16": False, "lora_rank": 8, "lora_alpha": 32, "lora_dropout": 0}
    if ORDER["in_order"]:
        settings |= {"dataset_shuffle": False, "train_dataloader_shuffle": False}
    sft_main([word for name, value in (settings | ORDER["settings"]).items() for word in (f"--{name}", str(value))])


def become_ranks() -> None:
    """What torchrun would do, but its store listens on every interface."""
    rank = next((rank for rank in range(1, ORDER["ranks"]) if not os.fork()), 0)
    os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
    os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ORDER["ranks"]))
    os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=ORDER["ranks"])


def common() -> dict:
    return {"use_cpu": True, "max_steps": max(1, ORDER["steps"]), "learning_rate": 1e-4, "report_to": "none"}


def watch() -> None:
    """Notes the time in `datasets`' passes over the rows, and what goes into each step. Ends the run after them."""
    import torch.distributed as dist
    from datasets import Dataset
    from transformers import Trainer, TrainerCallback

    def timed(method):
        def call(*arguments, **options):
            before, started = RESULT["tokenizing_seconds"], time.time()
            result = method(*arguments, **options)
            RESULT["tokenizing_seconds"] = before + time.time() - started  # `filter` calls `map`.
            return result

        return call

    Dataset.map, Dataset.filter = timed(Dataset.map), timed(Dataset.filter)
    training_step, examples, labels = Trainer.training_step, [], []

    class StepEnds(TrainerCallback):
        def on_step_end(self, *_, **__):
            ranks = [(examples, sum(labels))] * ORDER["ranks"]
            if len(ranks) > 1:
                dist.all_gather_object(ranks, ranks[0])
            every = [example for own, _ in ranks for example in own]
            RESULT["steps"].append({"time": time.time(), "examples": every, "labels": sum(n for _, n in ranks)})
            labels.clear()
            examples.clear()
            if len(RESULT["steps"]) == ORDER["steps"]:
                finish()

    def watched_step(trainer, model, inputs, *arguments, **options):
        if "started" not in RESULT:
            RESULT["started"] = time.time()
            RESULT["trained"] = sum(p.numel() for p in model.parameters() if p.requires_grad)
            mixed = {trainer.accelerator.mixed_precision} - {"no"}
            RESULT["precision"] = sorted({str(p.dtype) for p in model.parameters()} | mixed)
            trainer.add_callback(StepEnds())
            if not ORDER["steps"]:
                finish()
        masks = inputs.get("attention_mask", inputs["input_ids"] >= 0).bool()
        examples.extend(ids[mask].tolist() for ids, mask in zip(inputs["input_ids"], masks, strict=True))
        labels.append(int((inputs["labels"] != -100).sum()))
        return training_step(trainer, model, inputs, *arguments, **options)

    Trainer.training_step = watched_step


def finish() -> None:
    if os.environ.get("RANK", "0") == "0":
        with open("result.json", "w") as file:
            json.dump(RESULT, file)
    os._exit(0)


if __name__ == "__main__":
    if ORDER["ranks"] > 1:
        become_ranks()
    {"trl": train_with_trl, "swift": train_with_swift}[ORDER["tool"]]()
