"""An objective that the trainer has never heard of, over pairs of sequences, against a plain loop."""

import pytest
import torch
import torch.nn.functional as F
from support import plain, ranks, tiny
from support.cases import STRATEGIES, TRAIN_TYPES, every
from transformers import AutoTokenizer

from rayft.data.examples import Example, Sequence
from rayft.data.partition import Partitioner
from rayft.data.steps import Step
from rayft.objectives import Objective
from rayft.plan.memory import LOSS_CHUNK

# One answer takes several chunks of logits. With three workers, one of them gets a filler in the last step.
ROWS = tiny.pairs([(30, 8), (12, LOSS_CHUNK + 20), (25, 3), (9, 40), (40, 5), (3, 3)])
BATCH = 4
LEARNING_RATE = 1e-3
BETA = 0.05
NLL_WEIGHT = 0.01


class Ranking(Objective):
    """-log sigmoid(beta x (log p(answer) - log p(its first half))) + a little of the plain loss of both."""

    normalize_by = "examples"

    def loss(self, outputs, batch, context):
        whole, half = outputs.sequence_logprobs().view(-1, 2).unbind(1)
        loss = -F.logsigmoid(BETA * (whole - half)).sum() + NLL_WEIGHT * outputs.nll_sum()
        return loss, {"margin": (whole - half).sum()}


def as_pair(example):
    [whole] = example.sequences
    length = len(whole.input_ids) - int(whole.loss_mask.sum()) // 2 - 1
    return Example(whole, Sequence(whole.input_ids[:length], whole.loss_mask[:length]))


@pytest.fixture
def run(tmp_path, monkeypatch):
    split = Partitioner.split

    def split_pairs(partitioner, step):
        return split(partitioner, Step(step.info, [as_pair(example) for example in step.examples], step.outcomes))

    monkeypatch.setattr(Partitioner, "split", split_pairs)
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    common = {"dataset": dataset, "val_dataset": dataset, "output_dir": tmp_path, "shuffle": False}
    common |= {"global_batch_size": BATCH, "learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant"}
    return lambda **settings: ranks.train(job_changes={"objective": Ranking()}, **common | settings)


def plain_losses(model, tokenizer, rows):
    """The mean loss and the mean margin, one sequence at a time."""
    loss = margin = 0
    for row in rows:
        ids, labels = plain.encode(tokenizer, row)
        length = ids.shape[1] - int((labels != -100).sum()) // 2 - 1
        logprobs = []
        for end in (ids.shape[1], length):
            logits = model(input_ids=ids[:, :end]).logits[0, :-1]
            logprobs.append(-F.cross_entropy(logits, labels[0, 1:end], reduction="sum"))
        whole, half = logprobs
        loss = loss - F.logsigmoid(BETA * (whole - half)) - NLL_WEIGHT * (whole + half)
        margin = margin + whole - half
    return loss / len(rows), margin / len(rows)


def assert_matches_the_plain_loop(metrics, folder, train_type):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    _, model = plain.train(folder, ROWS, train_type, BATCH, rates=[])
    parameters = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, weight_decay=0)
    *steps, evaluation = metrics
    for line, rows in zip(steps, [ROWS[:BATCH], ROWS[BATCH:]], strict=True):
        loss, margin = plain_losses(model, tokenizer, rows)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        wanted = [loss.item(), margin.item(), norm.item()]
        assert [line["loss"], line["margin"], line["grad_norm"]] == pytest.approx(wanted, rel=1e-4)
    wanted = [value.item() for value in plain_losses(model, tokenizer, ROWS)]
    assert [evaluation["eval_loss"], evaluation["eval_margin"]] == pytest.approx(wanted, rel=1e-4)


@every(strategy=STRATEGIES, train_type=TRAIN_TYPES, quick=["zero3", "fsdp"])
def test_on_every_engine_with_shared_prefixes_and_fillers(run, model_dir, strategy, train_type):
    metrics = run(model=model_dir(), strategy=strategy, train_type=train_type, num_workers=3)
    assert metrics[0]["computed_tokens"] <= metrics[0]["tokens"], "the second of each pair is all shared"
    assert_matches_the_plain_loop(metrics, model_dir(), train_type)


@every(strategy=["zero3", "ddp"], train_type=["full"])
def test_with_sequence_parallelism(run, model_dir, strategy, train_type):
    metrics = run(model=model_dir(), strategy=strategy, train_type=train_type, num_workers=2, sequence_parallel_size=2)
    assert_matches_the_plain_loop(metrics, model_dir(), train_type)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("granite", {}), ("gemma3_text", {"final_logit_softcapping": 0.5})],
    ids=["stock logits", "capped logits"],
)
def test_with_other_output_layers(run, model_dir, family, changes):
    model = model_dir(family, **changes)
    assert_matches_the_plain_loop(run(model=model), model, "lora")
