"""The plain loop that judges rayft's objectives, itself judged by TRL's trainers."""

import math

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from support import plain, plain_objectives, tiny
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.gkd import GKDConfig, GKDTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

pytestmark = pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")

# TRL would learn the newline that ChatML has after a turn.
NO_NEWLINE = tiny.CHATML.replace("<|im_end|>\n", "<|im_end|>")
BATCH = 4
# Twice over two batches, so that the later steps meet rows that the model has learned.
RATES = [1e-3] * 4
PAIRS = plain_objectives.preference_rows(
    [(3, 1, 9), (30, 12, 2), (2, 25, 25), (5, 5, 1), (20, 3, 17), (1, 1, 1), (9, 30, 4), (7, 8, 6)]
)
LABELLED = plain_objectives.labelled_rows(
    [
        (3, 9, True),
        (30, 2, False),
        (2, 25, True),
        (5, 14, True),
        (20, 3, False),
        (1, 1, False),
        (9, 20, True),
        (7, 4, False),
    ]
)
QUESTIONS = tiny.pairs([(3, 1), (30, 2), (2, 40), (5, 5), (20, 20), (1, 1), (1, 25), (7, 3)])
PAIR_METRICS = {"rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies"}
PAIR_METRICS |= {"logps/chosen", "logps/rejected"}


@pytest.fixture(scope="module")
def folder(model_dir):
    return model_dir(template=NO_NEWLINE)


@pytest.fixture(scope="module")
def other_folder(model_dir):
    return model_dir(template=NO_NEWLINE, num_hidden_layers=1, initializer_range=0.15)


@pytest.fixture(scope="module")
def adapter(folder, tmp_path_factory):
    """Like a trained adapter, it changes what the model says."""
    path = tmp_path_factory.mktemp("adapter")
    torch.manual_seed(1)
    config = LoraConfig(r=4, lora_alpha=4, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(plain.load(folder), config).save_pretrained(path)
    return str(path)


@pytest.fixture
def arguments(tmp_path):
    """What makes a trainer of TRL comparable. The step is one micro-batch, since TRL takes some means over those."""
    return {
        "output_dir": str(tmp_path),
        "per_device_train_batch_size": BATCH,
        "max_steps": len(RATES),
        "learning_rate": RATES[0],
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch",
        "train_sampling_strategy": "sequential",
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def tokenizer_of(folder):
    # ORPO and SimPO append the tokenizer's end token unless the answer ends with it.
    return AutoTokenizer.from_pretrained(folder, eos_token="<|im_end|>", pad_token="<|endoftext|>")


def as_chats(rows):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant", "completion": "assistant"}
    chats = [
        {name: [{"role": roles[name], "content": value}] if name in roles else value for name, value in row.items()}
        for row in rows
    ]
    return Dataset.from_list(chats)


def steps_of(trainer):
    trainer.train()
    return [line for line in trainer.state.log_history if "loss" in line]


def assert_agree(ours, theirs):
    plain.assert_same_steps(ours, theirs)
    for step, wanted in zip(ours, theirs, strict=True):
        names = {name for name in wanted if name in PAIR_METRICS or name == "kl"}
        assert set(step) == {"loss", "grad_norm", *names}
        for name in names:
            # A reward is a difference of sums in the hundreds, and may be zero.
            assert step[name] == pytest.approx(wanted[name], rel=1e-4, abs=1e-4), name


def dpo_in_trl(folder, model, arguments, reference=None, peft_config=None, **settings):
    config = DPOConfig(**arguments | settings, pad_to_multiple_of=None)
    trainer = DPOTrainer(
        model,
        reference,
        config,
        train_dataset=as_chats(PAIRS),
        processing_class=tokenizer_of(folder),
        peft_config=peft_config,
    )
    return steps_of(trainer)


@pytest.mark.parametrize(
    ("settings", "in_trl"),
    [
        ({}, {}),
        ({"loss_type": "hinge", "beta": 0.3}, {"loss_type": ["hinge"], "beta": 0.3}),
        ({"loss_type": "ipo"}, {"loss_type": ["ipo"]}),
        ({"sft_weight": 0.5}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.5]}),
        # TRL's sigmoid ignores the smoothing. Its aot has it, and is the same loss when there is one pair to sort.
        (
            {"label_smoothing": 0.2},
            {
                "loss_type": ["aot"],
                "label_smoothing": 0.2,
                "per_device_train_batch_size": 1,
                "gradient_accumulation_steps": BATCH,
            },
        ),
    ],
    ids=["sigmoid", "hinge", "ipo", "sft", "smoothing"],
)
def test_dpo(folder, arguments, settings, in_trl):
    ours, _ = plain_objectives.train(folder, PAIRS, "dpo", "full", BATCH, RATES, **settings)
    assert_agree(ours, dpo_in_trl(folder, plain.load(folder), arguments, plain.load(folder), **in_trl))


def test_dpo_with_another_reference(folder, other_folder, arguments):
    ours, _ = plain_objectives.train(folder, PAIRS, "dpo", "full", BATCH, RATES, ref_model=other_folder)
    assert_agree(ours, dpo_in_trl(folder, plain.load(folder), arguments, plain.load(other_folder)))


def test_dpo_with_a_new_adapter(folder, arguments):
    ours, _ = plain_objectives.train(folder, PAIRS, "dpo", "lora", BATCH, RATES)
    lora = LoraConfig(r=8, lora_alpha=32, target_modules="all-linear")
    assert_agree(ours, dpo_in_trl(folder, plain.load(folder), arguments, peft_config=lora))


def test_dpo_with_a_continued_adapter(folder, adapter, arguments):
    ours, _ = plain_objectives.train(folder, PAIRS, "dpo", "lora", BATCH, RATES, adapter=adapter)
    assert ours[0]["loss"] == pytest.approx(math.log(2))
    model = PeftModel.from_pretrained(plain.load(folder), adapter, is_trainable=True)
    assert_agree(ours, dpo_in_trl(folder, model, arguments))


def test_kto(folder, arguments):
    weights = {"desirable_weight": 1.5, "undesirable_weight": 0.7}
    config = KTOConfig(**arguments, **weights, pad_to_multiple_of=None)
    trainer = KTOTrainer(
        plain.load(folder),
        plain.load(folder),
        config,
        train_dataset=as_chats(LABELLED),
        processing_class=tokenizer_of(folder),
    )
    # This trainer shuffles the rows once, whatever the sampling strategy.
    rows = Dataset.from_list(LABELLED).shuffle(seed=config.seed).to_list()
    ours, _ = plain_objectives.train(folder, rows, "kto", "full", BATCH, RATES, **weights)
    assert max(step["kl"] for step in ours) > 0.1
    assert_agree(ours, steps_of(trainer))


@pytest.mark.parametrize("settings", [{}, {"beta": 1.5, "simpo_gamma": 0.4, "label_smoothing": 0.1}])
def test_simpo(folder, arguments, settings):
    ours, _ = plain_objectives.train(folder, PAIRS, "simpo", "full", BATCH, RATES, **settings)
    in_trl = {"loss_type": "simpo", "cpo_alpha": 0.0, "beta": 2.0, "simpo_gamma": 1.0} | settings
    trainer = CPOTrainer(
        plain.load(folder),
        CPOConfig(**arguments, **in_trl, remove_unused_columns=False),
        train_dataset=as_chats(PAIRS),
        processing_class=tokenizer_of(folder),
    )
    assert_agree(ours, steps_of(trainer))


class ORPOOnAnswers(ORPOTrainer):
    """TRL's NLL is a mean over all tokens of the chosen sides, prompts included. This one is over each answer."""

    def concatenated_forward(self, model, batch):
        chosen_logps, *others, _ = super().concatenated_forward(model, batch)
        return chosen_logps, *others, -chosen_logps.mean()


def test_orpo(folder, arguments):
    ours, _ = plain_objectives.train(folder, PAIRS, "orpo", "full", BATCH, RATES)
    trainer = ORPOOnAnswers(
        plain.load(folder),
        ORPOConfig(**arguments, remove_unused_columns=False),
        train_dataset=as_chats(PAIRS),
        processing_class=tokenizer_of(folder),
    )
    assert_agree(ours, steps_of(trainer))


class GKDWithTemperature(GKDTrainer):
    """TRL's loss takes a temperature, but its trainer does not pass it."""

    def generalized_jsd_loss(self, **inputs):
        return super().generalized_jsd_loss(**inputs, temperature=self.temperature)


@pytest.mark.parametrize(("beta", "temperature"), [(0.0, 1.0), (0.3, 1.0), (1.0, 1.0), (0.3, 2.0)])
def test_distillation(folder, other_folder, arguments, beta, temperature):
    settings = {"teacher_model": other_folder, "beta": beta, "distill_temperature": temperature}
    ours, _ = plain_objectives.train(folder, QUESTIONS, "distill", "full", BATCH, RATES, **settings)
    chats = [
        {"messages": [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]}
        for row in QUESTIONS
    ]
    trainer_class = GKDTrainer if temperature == 1 else GKDWithTemperature
    trainer = trainer_class(
        plain.load(folder),
        plain.load(other_folder),
        GKDConfig(**arguments, lmbda=0.0, beta=beta, temperature=temperature),
        train_dataset=Dataset.from_list(chats),
        processing_class=tokenizer_of(folder),
    )
    assert_agree(ours, steps_of(trainer))


@pytest.mark.parametrize("template", [tiny.CHATML, NO_NEWLINE], ids=["newline", "no newline"])
def test_the_labels_end_with_the_turn(folder, template):
    tokenizer = tiny.tokenizer(template)
    logits, labels = plain_objectives.answer_logits(plain.load(folder), tokenizer, {"prompt": "abc"}, "xy\n")
    assert tokenizer.decode(labels) == "xy\n<|im_end|>"
    assert len(logits) == len(labels)


def test_a_kto_step_of_one_has_no_reference_point(folder, other_folder):
    model = plain.load(other_folder)
    reference = plain.load(folder)
    figures = plain_objectives.evaluate(model, reference, tokenizer_of(folder), LABELLED[:1], "kto")
    # Paired with its own answer, this row would give a z above 0.
    assert figures["rewards/chosen"] > 0
    assert figures["kl"] == 0
    assert set(figures) == {"loss", "kl", "rewards/chosen", "logps/chosen"}
