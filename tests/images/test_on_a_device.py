"""Images on a device, where those of several examples pass through the tower together."""

import pytest
from support import devices, image_rows, plain_cases, resuming
from support.cases import slow

pytestmark = pytest.mark.gpu
ROWS = image_rows.questions(10)
# Those of the same precisions on text.
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}


@pytest.mark.parametrize(
    ("family", "strategy", "train_type", "trains_vision", "dtype"),
    [
        ("qwen3_vl", "ddp", "lora", False, "float32"),
        ("idefics3", "fsdp", "full", True, "bfloat16"),
        slow("qwen2_5_vl", "zero3", "lora", True, "bfloat16"),
        slow("llava", "zero2", "full", False, "bfloat16"),
        slow("gemma3", "ddp", "lora", False, "bfloat16"),
    ],
)
def test_a_device_gives_the_plain_loops_steps(vlm, tmp_path, family, strategy, train_type, trains_vision, dtype):
    if dtype == "bfloat16" and not devices.card().bf16:
        pytest.skip("the device has no bfloat16")
    parts = dict.fromkeys(["train_projector", "train_vision_tower"], trains_vision)
    dataset = image_rows.write_data(tmp_path, ROWS)
    settings = {"strategy": strategy, "train_type": train_type, "torch_dtype": dtype, "max_length": 256} | parts
    settings |= {"val_dataset": dataset, "metrics": ["exact_match"], "max_new_tokens": 2, "eval_on_start": False}
    metrics = devices.train(
        model=vlm(family), dataset=dataset, output_dir=tmp_path / "out", **resuming.IN_ORDER | settings
    )
    wanted = plain_cases.train_on_images(vlm(family), ROWS, tmp_path, train_type, batch=5, rates=[1e-3] * 2, **parts)[0]
    for name in ("loss", "grad_norm"):
        actual = [line[name] for line in metrics if "loss" in line]
        assert actual == pytest.approx([line[name] for line in wanted], rel=TOLERANCES[dtype]), name
    assert metrics[-1]["eval_answers"] == len(ROWS)
