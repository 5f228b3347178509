"""What is computed and kept for images, and by whom."""

import pickle
from dataclasses import replace

import pytest
import torch
from support import clusters, image_rows, plain, ranks, tiny
from support.image_rows import chat
from transformers.models.llama.modeling_llama import LlamaMLP

from rayft.data.images import pixels
from rayft.data.images.pixels import PixelSupply
from rayft.data.images.processor import Processor
from rayft.data.partition import Partitioner
from rayft.data.steps import Cursor
from rayft.errors import InputError
from rayft.model import image_features
from rayft.model.loading import load_model
from rayft.model.packed_model import PackedModel


@pytest.fixture
def settings(vlm, tmp_path):
    """Each of three steps has two questions on each of two images."""
    rows = [chat(f"<image>question {number}?", images=[f"{number % 2}.png"]) for number in range(12)]
    dataset = image_rows.write_data(tmp_path, rows)
    return {
        "model": vlm("llava"),
        "dataset": dataset,
        "output_dir": tmp_path / "out",
        "global_batch_size": 4,
        "shuffle": False,
    }


def packed_model(job, recomputed_layers=0):
    lm = load_model(job.config, job.outline.capabilities, [], recomputed_layers)
    supply = PixelSupply(job.outline.processor)
    return PackedModel(lm, job.outline.capabilities, torch.device("cpu"), pixels=supply).train()


def rank_batches(settings, ranks_count=1):
    partitioner = Partitioner(ranks=ranks_count, micro_batch_tokens=1000, share_prefixes=True)
    return [partitioner.split(step) for step in ranks.steps(**settings)]


def nll(model, batch):
    return model(batch, lambda outputs, _: outputs.nll_sum())


@pytest.mark.parametrize(
    ("changes", "cache_bytes", "passes"), [({}, 1 << 20, 2), ({}, 0, 6), ({"train_projector": True}, 1 << 20, 6)]
)
def test_an_image_passes_through_the_tower_once_in_a_step_and_once_in_all_if_that_is_frozen(
    settings, monkeypatch, changes, cache_bytes, passes
):
    monkeypatch.setattr(image_features, "CACHE_BYTES", cache_bytes)
    model = packed_model(ranks.planned_job(**settings | changes))
    calls = []
    model.images.modules[0].register_forward_hook(lambda *_: calls.append(1))
    for [batch] in rank_batches(settings):
        [micro_batch] = batch.micro_batches
        nll(model, micro_batch)
        assert sum(shared > micro_batch.images[0].spans[0].stop for shared in micro_batch.shared) == 2
    assert len(calls) == passes


@pytest.mark.parametrize("recomputed_layers", [0, 2])
@pytest.mark.parametrize(("flag", "keeps"), [("train_projector", False), ("train_vision_tower", True)])
def test_a_frozen_tower_keeps_no_activations(settings, flag, keeps, recomputed_layers):
    model = packed_model(ranks.planned_job(**settings, **{flag: True}), recomputed_layers)
    has_graph = []
    tower = model.images.modules[0]
    tower.register_forward_hook(lambda _, __, output: has_graph.append(output.last_hidden_state.requires_grad))
    nll(model, rank_batches(settings)[0][0].micro_batches[0]).backward()
    assert set(has_graph) == {keeps}


def test_the_planner_counts_the_tower(settings):
    settings |= {"gradient_checkpointing": False, "micro_batch_tokens": 2048}
    text_rows = tiny.write_jsonl(settings["output_dir"].parent / "text.jsonl", [chat("text")])
    text = ranks.planned_job(**settings | {"dataset": text_rows}).plan
    frozen = ranks.planned_job(**settings).plan
    trained = ranks.planned_job(**settings, train_vision_tower=True).plan
    assert text.memory_bytes["activations"] == frozen.memory_bytes["activations"] < trained.memory_bytes["activations"]


def test_a_rank_gets_the_pixels_of_its_own_images_and_no_batch_carries_any(settings):
    rows = [chat(f"<image>what{number}?", images=[f"{number}.png"]) for number in range(4)]
    settings["dataset"] = tiny.write_jsonl(settings["output_dir"].parent / "each.jsonl", rows)
    spec = ranks.prepare(**settings)[1].processor
    [by_rank] = rank_batches(settings, ranks_count=2)
    asked_by_rank = []
    for batch in by_rank:
        asked = []

        def process(jobs, _room, asked=asked):
            asked += [file.name for files in jobs for file in files]
            return [Processor(spec).process(files) for files in jobs]

        supply = PixelSupply(spec)
        supply.consumers.append(lambda _: True)
        assert list(supply.beside([batch, replace(batch, info=replace(batch.info, after=Cursor(step=2)))], process))
        assert b"PNG" not in pickle.dumps(batch)
        asked_by_rank.append(asked)
    assert [len(asked) for asked in asked_by_rank] == [2, 2]
    assert len({*asked_by_rank[0], *asked_by_rank[1]}) == 4


def test_pixels_beyond_the_limit_are_made_when_they_are_needed(settings, monkeypatch):
    monkeypatch.setattr(pixels, "MOST_BYTES_AHEAD", 1)
    supply = PixelSupply(ranks.prepare(**settings)[1].processor)
    supply.consumers.append(lambda _: True)
    made = []
    process = supply.processor.process
    monkeypatch.setattr(supply.processor, "process", lambda files: made.append(files) or process(files))
    [batch] = supply.beside(rank_batches(settings)[0], process=None)
    assert len(made) == 1
    distinct = {images.key: images for images in batch.micro_batches[0].images}
    assert len({supply.get(images).per_image["pixel_values"].tobytes() for images in distinct.values()}) == 2


@pytest.mark.ray
@pytest.mark.chaos
def test_on_ray_the_steps_are_the_same_also_when_an_image_actor_dies(vlm, head, tmp_path):
    dataset = image_rows.write_data(tmp_path, image_rows.questions(600))
    settings = {"model": vlm(), "dataset": dataset, "global_batch_size": 8, "train_projector": True}
    settings |= {"split_dataset_ratio": 0.02, "num_workers": 2, "strategy": "zero3"}
    words = [clusters.BIN / "rayft", "train", *clusters.flags(settings | {"output_dir": tmp_path / "out"})]
    with clusters.running(words, head) as process:
        clusters.wait_for(
            lambda: (tmp_path / "out/metrics.jsonl").exists() and (tmp_path / "out/metrics.jsonl").read_text()
        )
        actors = clusters.actors(head, "ImageActor")
        assert len(actors) == 2
        actors[0].kill()
        _, errors = process.communicate(timeout=250)
    assert process.returncode == 0, errors
    wanted = ranks.train(**settings | {"num_workers": 1, "strategy": "ddp"}, output_dir=tmp_path / "plain")
    lines = tiny.read_jsonl(tmp_path / "out/metrics.jsonl")
    plain.assert_same_steps(lines, [line for line in wanted if "loss" in line])
    assert lines[-1]["eval_loss"] == pytest.approx(wanted[-1]["eval_loss"], rel=1e-4)


def test_a_model_that_skips_layers_for_text_is_not_sharded(settings, monkeypatch):
    """As one with cross-attention does. The probe's text is shorter than its sequences with an image."""
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda mlp, x: forward(mlp, x) if x.shape[1] > 7 else x)
    with pytest.raises(InputError, match="Use --strategy ddp"):
        ranks.planned_job(**settings, num_workers=2, strategy="fsdp")
    assert ranks.planned_job(**settings, num_workers=2).outline.capabilities.has_unused_weights
