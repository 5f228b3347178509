"""The saved model."""

import json

import pytest
import torch
from safetensors.torch import save_file
from support import plain, ranks, tiny
from support.cases import slow
from transformers import AutoTokenizer, GenerationConfig

from rayft.errors import TrainingError
from rayft.model.export import verify_weights


@pytest.mark.parametrize(("family", "strategy"), [("llama", "zero3"), ("mixtral", "fsdp"), slow("gemma3", "fsdp")])
def test_a_model_is_exported_in_pieces(train, reference, model_dir, monkeypatch, tmp_path, family, strategy):
    monkeypatch.setattr("rayft.model.export.SMALLEST_PIECE", 1)
    model = model_dir(family)
    train(model=model, train_type="full", strategy=strategy, num_workers=2, micro_batch_tokens=150)
    index = json.loads((tmp_path / "model/model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    _, trained = reference(model, "full")
    plain.assert_same_model(model, tmp_path / "model", trained)


def test_the_result_stops_at_the_end_of_its_turn(model_dir, tmp_path):
    """The base model stops at another token than the one that ends a turn."""
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"question": "ping", "answer": "pong"}])
    ranks.train(
        model=model_dir(), dataset=dataset, output_dir=tmp_path, train_type="full", max_steps=40, learning_rate=1e-2
    )
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    chat = [{"role": "user", "content": "ping"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    generated = plain.load(tmp_path / "model").generate(**prompt, max_new_tokens=20)
    assert tokenizer.decode(generated[0, prompt.input_ids.shape[1] :]) == "pong<|im_end|>"


@pytest.mark.parametrize("train_type", ["lora", "full"])
def test_generation_settings_that_transformers_would_not_save_are_kept(train, tmp_path, train_type):
    model = tiny.save_model(tmp_path / "base", "llama")
    (tmp_path / "base/generation_config.json").write_text(json.dumps({"temperature": 0.6, "eos_token_id": 256}))
    train(model=model, train_type=train_type)
    generation = GenerationConfig.from_pretrained(tmp_path / "model")
    assert generation.temperature == 0.6
    assert generation.eos_token_id == [258, 256]


def test_a_model_that_did_not_change_is_not_a_result(train, tmp_path):
    with pytest.raises(TrainingError, match="changed no weight"):
        train(train_type="full", learning_rate=1e-30)
    assert not list(tmp_path.glob("model*"))


@pytest.mark.parametrize(("weight", "problem"), [([1.0], "1 of its 2 parameters"), ([1.0, float("nan")], "not finite")])
def test_saved_files_are_checked(tmp_path, weight, problem):
    save_file({"weight": torch.tensor(weight)}, tmp_path / "model.safetensors")
    with pytest.raises(TrainingError, match=problem):
        verify_weights(tmp_path, expected=2)
