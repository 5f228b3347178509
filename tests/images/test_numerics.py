"""Training on images gives the loss and gradient norm of the stock model, one example at a time."""

import json

import pytest
from support import plain, plain_cases, plain_images, ranks, tiny, vlms
from support.cases import STRATEGIES, TRAIN_TYPES, combinations, slow

FAMILIES = list(vlms.FAMILIES)
PADDING_FREE = [family for family in FAMILIES if family != "gemma3"]
RATE = 1e-3
BATCH = 4
# Pictures 0 and 1 have one size, so their rows have the same tokens.
SIZES = [(16, 16), (16, 16), (32, 12), (10, 30), (24, 24)]
TRAINED_PARTS = {
    "language": {},
    "projector": {"train_projector": True},
    "tower": {"train_vision_tower": True},
    "all": {"train_projector": True, "train_vision_tower": True},
}


def with_images(row, pictures):
    return row | {"images": [f"{number}.png" for number in pictures]} if pictures else row


def chat(*texts, pictures=()):
    """The user and the assistant take turns."""
    messages = [{"role": "assistant" if number % 2 else "user", "content": text} for number, text in enumerate(texts)]
    return with_images({"messages": messages}, pictures)


MANY_IMAGES = [
    chat("<image>what is this?", "noise", pictures=[0]),
    chat("compare <image> with <image>, please", "one is wide and the other is tall", pictures=[2, 3]),
    chat("hello", "hi", "look:<image>", "a square", "<image><image>and these?", "two more", pictures=[4, 1, 2]),
    chat("a row with no image", "is fine too"),
]
NO_IMAGE = [chat("one", "1"), chat("two and two", "make four"), chat("a", "b", "c", "d"), chat("x" * 40, "y" * 20)]
# However the rows are split, a rank has no image.
ONE_IMAGE = [
    chat("three", "3"),
    chat("and here?<image>", "tall", pictures=[3]),
    chat("z" * 30, "ok"),
    chat("5", "five"),
]
MIXED = [*MANY_IMAGES, *NO_IMAGE, *ONE_IMAGE]
# Engines learn the order of their layers, and which weights get a gradient, from the first step.
TEXT_FIRST = [*NO_IMAGE, *ONE_IMAGE, *MANY_IMAGES]
INTRODUCTION = "Look well at this picture before you answer: "
QUESTIONS = [
    *(chat(f"<image>{INTRODUCTION}{word}?", word[::-1], pictures=[2]) for word in ("size", "shape", "colour", "age")),
    # Equal tokens with different pixels.
    *(chat(f"{INTRODUCTION}<image>what?", word, pictures=[n % 2]) for n, word in enumerate(["ab", "ab", "cd", "ef"])),
    # The common prefix ends between two images, and before a third.
    chat(f"<image>{INTRODUCTION}<image>same?", "no", pictures=[4, 0]),
    chat(f"<image>{INTRODUCTION}<image>same?", "no", pictures=[4, 1]),
    chat(f"<image>{INTRODUCTION}<image>same?", "no", "<image>now?", "yes", pictures=[4, 1, 3]),
    chat(f"<image>{INTRODUCTION}alone?", "yes", pictures=[4]),
]
PROMPTS = [
    ("<image>what is this?", [0]),
    ("<image>what is this?", [1]),
    ("compare <image> with <image>", [2, 3]),
    ("no image", []),
    *((f"text number {number}", []) for number in range(7)),
    ("and here?<image>", [4]),
]
PAIRS = [
    with_images({"prompt": prompt, "chosen": "good" * (1 + number % 3), "rejected": f"bad {number}"}, pictures)
    for number, (prompt, pictures) in enumerate(PROMPTS)
]
LABELLED = [
    with_images({"prompt": prompt, "completion": f"answer {number}", "label": number % 3 > 0}, pictures)
    for number, (prompt, pictures) in enumerate(PROMPTS)
]


@pytest.fixture
def settings_for(vlm, tmp_path):
    def settings_for(family, rows):
        vlms.write_pictures(tmp_path, SIZES)
        return {
            "model": vlm(family),
            "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", rows),
            "output_dir": tmp_path / "out",
            "shuffle": False,
            "lr_scheduler_type": "constant",
            "learning_rate": RATE,
            "global_batch_size": BATCH,
            "max_length": 512,
        }

    return settings_for


@pytest.fixture
def compare(settings_for, tmp_path):
    """Three steps in rayft and in the plain loop. The result is rayft's metrics."""

    def compare(family, rows, train_type, parts="language", objective="sft", teacher_model=None, **changes):
        settings = settings_for(family, rows) | {"num_workers": 2} | changes
        shared = TRAINED_PARTS[parts] | {"train_type": train_type, "objective": objective}
        if teacher_model:
            shared["teacher_model"] = teacher_model
        metrics = ranks.train(**settings, **shared)
        base = settings["model"]
        wanted, trained = plain_cases.train_on_images(base, rows, tmp_path, batch=BATCH, rates=[RATE] * 3, **shared)
        plain.assert_same_steps(metrics, wanted)
        # No loss shows the last update.
        encoder = plain_images.encoder_of(base, tmp_path)
        plain_images.assert_same_model(base, tmp_path / "out/model", trained, encoder, MANY_IMAGES[2])
        return metrics

    return compare


@pytest.mark.parametrize(
    ("family", "strategy", "train_type", "parts"),
    combinations(
        FAMILIES,
        STRATEGIES,
        TRAIN_TYPES,
        ["language", "all"],
        quick=[
            ("idefics3", "zero3", "lora", "language"),
            ("qwen2_5_vl", "zero2", "full", "all"),
            ("qwen3_vl", "fsdp", "lora", "all"),
            ("gemma3", "ddp", "lora", "all"),
            ("llava", "zero1", "full", "language"),
        ],
    ),
)
def test_every_engine_matches_the_plain_loop_with_any_mix_of_ranks(compare, family, strategy, train_type, parts):
    compare(family, MIXED, train_type, parts, strategy=strategy, gradient_checkpointing=False)


@pytest.mark.parametrize(
    ("family", "strategy"), combinations(FAMILIES, STRATEGIES, quick=[("llava", "zero3"), ("gemma3", "fsdp")])
)
def test_the_first_image_may_come_after_the_first_step(compare, family, strategy):
    """With checkpointing, and with several micro-batches on a rank, some of which have no image."""
    compare(family, TEXT_FIRST, "full", "all", strategy=strategy, gradient_checkpointing=True, micro_batch_tokens=64)


@pytest.mark.parametrize(
    ("family", "train_type", "parts"),
    combinations(
        FAMILIES,
        TRAIN_TYPES,
        ["projector", "tower"],
        quick=[("qwen3_vl", "full", "projector"), ("idefics3", "lora", "tower")],
    ),
)
def test_the_projector_and_the_tower_train_apart(compare, family, train_type, parts):
    compare(family, MIXED, train_type, parts, gradient_checkpointing=True)


@pytest.mark.parametrize(
    ("family", "parts", "sharing"),
    combinations(
        PADDING_FREE,
        ["language", "all"],
        [True, False],
        quick=[("idefics3", "language", True), ("qwen3_vl", "all", True), ("llava", "language", False)],
    ),
)
def test_questions_on_one_image_share_it_and_different_images_do_not(compare, family, parts, sharing):
    metrics = compare(family, QUESTIONS, "lora", parts, share_prefixes=sharing)
    fractions = [line["computed_tokens"] / line["tokens"] for line in metrics if "loss" in line]
    if sharing:
        assert fractions[0] < 0.8
    else:
        assert fractions == [1, 1, 1]


@pytest.mark.parametrize("family", ["qwen2_5_vl", *(slow(family) for family in FAMILIES if family != "qwen2_5_vl")])
def test_one_question_on_two_images_gives_two_losses(settings_for, tmp_path, family):
    """The steps have the images (0, 0), (1, 1) and (0, 1), and hardly change the weights."""
    rows = [chat("<image>what is this?", "noise", pictures=[number]) for number in (0, 0, 1, 1, 0, 1)]
    settings = settings_for(family, rows) | {"global_batch_size": 2, "learning_rate": 1e-12}
    first, second, both = (line["loss"] for line in ranks.train(**settings, num_workers=1) if "loss" in line)
    wanted, _ = plain_cases.train_on_images(settings["model"], rows, tmp_path, "lora", batch=2, rates=[0, 0, 0])
    assert [first, second, both] == pytest.approx([step["loss"] for step in wanted], rel=1e-5)
    assert abs(first - second) > 1e-4 * first


@pytest.mark.parametrize(
    ("family", "strategy", "parts"),
    combinations(PADDING_FREE, ["ddp", "zero3", "fsdp"], ["language", "all"], quick=[("qwen3_vl", "ddp", "all")]),
)
def test_sequence_parallelism_may_cut_through_an_image(compare, family, strategy, parts):
    rows = [*MANY_IMAGES, *NO_IMAGE, *QUESTIONS[-BATCH:]]
    compare(family, rows, "lora", parts, strategy=strategy, sequence_parallel_size=2)


@pytest.mark.parametrize(
    ("family", "parts"), combinations(FAMILIES, ["language", "all"], quick=[("qwen2_5_vl", "language")])
)
def test_one_worker_matches_the_plain_loop_in_two_lanes(compare, monkeypatch, tmp_path, family, parts):
    monkeypatch.setattr("rayft.trainer.worker.threads_divide_evenly", lambda: True)
    compare(family, [*MANY_IMAGES, *QUESTIONS[BATCH:]], "lora", parts, num_workers=1)
    # With trained vision weights, the planner keeps to one lane.
    if family in PADDING_FREE and parts == "language":
        assert json.loads((tmp_path / "out/plan.json").read_text())["two_lanes"]


@pytest.mark.parametrize(
    ("family", "strategy", "train_type", "parts"),
    combinations(
        FAMILIES,
        ["ddp", "zero3", "fsdp"],
        TRAIN_TYPES,
        ["language", "all"],
        quick=[("qwen2_5_vl", "ddp", "lora", "all"), ("idefics3", "fsdp", "full", "language")],
    ),
)
def test_dpo_matches_the_plain_loop(compare, family, strategy, train_type, parts):
    compare(family, PAIRS, train_type, parts, "dpo", strategy=strategy)


@pytest.mark.parametrize("family", ["llava", *(slow(family) for family in FAMILIES if family != "llava")])
def test_kto_keeps_a_prompt_with_its_images_when_it_swaps_the_answers(compare, family):
    compare(family, LABELLED, "lora", objective="kto")


@pytest.mark.parametrize("family", [slow(family) for family in FAMILIES])
def test_the_teacher_sees_the_images_through_its_own_tower(compare, vlm, family):
    compare(family, MIXED, "lora", objective="distill", teacher_model=vlm(family, seed=1))


@pytest.mark.parametrize("family", FAMILIES)
def test_only_images_that_attend_both_ways_leave_the_padding_free_path(settings_for, family):
    job = ranks.planned_job(**settings_for(family, MIXED))
    assert job.outline.capabilities.padding_free == (family in PADDING_FREE)
