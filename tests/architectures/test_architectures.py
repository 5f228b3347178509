"""A few classes of each kind. `make test-models` judges all of them in the same way."""

import pytest
from peft import LoraConfig, get_peft_model
from support import architectures, plain
from support.cases import slow

from architectures.judging import judge
from rayft.config import Config
from rayft.errors import InputError
from rayft.model.merging import merging
from rayft.model.outline import check_model


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("Qwen3_5ForConditionalGeneration", "fast"),
        ("Llama4ForCausalLM", "fast"),
        ("Gemma4ForCausalLM", "fast"),
        ("BloomForCausalLM", "fallback"),
        slow("Gemma3nForCausalLM", "fast"),
        slow("Mistral3ForConditionalGeneration", "fast"),
        slow("Qwen2_5_VLForConditionalGeneration", "fast"),
        slow("Qwen3VLForConditionalGeneration", "fast"),
        slow("NemotronHForCausalLM", "fast"),
        slow("DeepseekV32ForCausalLM", "fallback"),
        # PEFT cannot load some of its adapters.
        slow("LagunaForCausalLM", "fast"),
        # It multiplies its logits by what others divide them by.
        slow("HyperCLOVAXForCausalLM", "fast"),
        # No automatic loader knows its config.
        slow("MllamaForCausalLM", "fast"),
        # It stores a tied weight under its second name.
        slow("CamembertForCausalLM", "fallback"),
        slow("ZambaForCausalLM", "fast"),
    ],
)
def test_a_class_trains_as_the_stock_model_and_its_results_load(tmp_path, name, verdict):
    result = judge(name, tmp_path)
    assert result["verdict"] == verdict, result.get("traceback") or result["why"]


def outline(name, **changes):
    config = architectures.published_config(name)
    config.update(changes)
    return check_model(Config(model="MODEL"), config, max_length=2048, special_ids=[])


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("BertLMHeadModel", {"is_decoder": False}, r"MODEL \(bert\).*sees the tokens that it should predict"),
        ("BartForCausalLM", {"is_encoder_decoder": True}, r"MODEL \(bart\).*is an encoder-decoder"),
        ("BlipForConditionalGeneration", {}, r"MODEL \(blip\).*does not run on text alone"),
        ("DeepseekOcr2ForConditionalGeneration", {}, "PEFT would not load an adapter of MODEL"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name(name, changes, reason):
    with pytest.raises(InputError, match=reason):
        outline(name, **changes)


@pytest.mark.parametrize(
    "name",
    [
        "GptOssForCausalLM",
        "GraniteMoeHybridForCausalLM",
        "Mistral3ForConditionalGeneration",
        slow("Gemma3nForCausalLM"),
        slow("Gemma4ForConditionalGeneration"),
        slow("Llama4ForConditionalGeneration"),
    ],
)
def test_a_published_size_plans_on_the_fast_path(name):
    found = outline(name)
    assert found.capabilities.notes == ()
    assert found.shape.num_params > 1e9


def test_an_adapter_on_layers_that_share_their_weights_is_not_merged(tmp_path):
    base = plain.load(architectures.save_tiny(tmp_path, "ZambaForCausalLM"))
    with pytest.raises(InputError, match="q_proj shares its weight"):
        merging(get_peft_model(base, LoraConfig(target_modules=["q_proj"])))
