"""What is done with a run: the best checkpoint, eval, export and chat."""

import io
import json
import shutil
import subprocess
import sys

import pytest
import torch
import yaml
from support import clusters, plain, ranks, tiny
from support.files import upload_folder
from transformers import AutoModelForCausalLM, AutoTokenizer

from rayft.checkpoint.format import checkpoint_steps
from rayft.checkpoint.locate import find_trained
from rayft.cli import main
from rayft.cli.arguments import parse_arguments
from rayft.events import Command

IN_ORDER = {"shuffle": False, "lr_scheduler_type": "constant", "learning_rate": 1e-2, "global_batch_size": 5}
HELD_OUT = tiny.pairs([(5, 50), (30, 2), (1, 1), (8, 8), (2, 70), (3, 3), (9, 1)], seed=1)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    held_out = tiny.write_jsonl(folder / "held_out.jsonl", [*HELD_OUT[:3], "{broken", *HELD_OUT[3:]])
    return {"dataset": tiny.write_jsonl(folder / "rows.jsonl", tiny.UNEQUAL), "val_dataset": held_out}


@pytest.fixture(scope="module")
def runs(model_dir, files, tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in ("lora", "full")}
    for kind, folder in folders.items():
        ranks.train(model=model_dir(), output_dir=folder, train_type=kind, save_steps=2, **files, **IN_ORDER)
    return folders


def plain_scores(model, base):
    tokenizer = AutoTokenizer.from_pretrained(base)
    correct = 0
    label_tokens = 0
    with torch.no_grad():
        for row in HELD_OUT:
            input_ids, labels = plain.encode(tokenizer, row)
            predictions = model(input_ids).logits[0, :-1].argmax(1)
            correct += int((predictions == labels[0, 1:]).sum())
            label_tokens += int((labels != -100).sum())
        loss = sum(plain.losses(model, tokenizer, HELD_OUT)).item()
    return loss, correct / label_tokens


def assert_scores(scores, model, base):
    loss, accuracy = plain_scores(model, base)
    assert (scores["loss"], scores["token_accuracy"]) == pytest.approx((loss, accuracy), rel=1e-5)
    assert scores["perplexity"] == pytest.approx(torch.tensor(loss).exp().item(), rel=1e-4)
    assert (scores["rows"], scores["kept"], [row["line"] for row in scores["rejected_rows"]]) == (8, 7, [4])


ZERO3 = {"num_workers": 2, "strategy": "zero3"}
UNEVEN_BATCHES = {"num_workers": 2, "global_batch_size": 3}


@pytest.mark.parametrize(
    ("kind", "part", "steps", "settings"),
    [
        ("full", "", 3, {"num_workers": 1}),
        ("lora", "model", 3, ZERO3),
        ("lora", "checkpoints/step-000002", 2, UNEVEN_BATCHES),
        ("full", "checkpoints/step-000002", 2, UNEVEN_BATCHES),
        pytest.param("lora", "", 3, {"num_workers": 1}, marks=pytest.mark.chaos),
        pytest.param("full", "model", 3, ZERO3, marks=pytest.mark.chaos),
    ],
)
def test_eval_equals_the_plain_loop(model_dir, runs, files, kind, part, steps, settings):
    # A run and a checkpoint know their validation data.
    data = {"dataset": files["val_dataset"]} if part == "model" else {}
    scores = ranks.evaluate(model=runs[kind] / part, **data, **settings)
    assert_scores(scores, plain.train(model_dir(), tiny.UNEQUAL, kind, 5, [1e-2] * steps)[1], model_dir())
    assert kind == "lora" or scores["token_accuracy"] > 0


@pytest.mark.parametrize("family", ["llama", "granite"])
def test_eval_of_a_base_model_on_either_loss(model_dir, files, family):
    scores = ranks.evaluate(model=model_dir(family), dataset=files["val_dataset"], sequence_parallel_size=2)
    assert_scores(scores, plain.load(model_dir(family)), model_dir(family))


def test_eval_takes_the_named_data_whole_whatever_the_recipe_holds_out(runs, files, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("dataset: absent.jsonl\nsplit_dataset_ratio: 0.2")
    words = ["eval", recipe, "--model", runs["lora"], "--dataset", files["val_dataset"]]
    config = parse_arguments([str(word) for word in words]).config
    scores = ranks.evaluate(**config.model_dump(exclude_unset=True))
    assert scores["kept"] == len(HELD_OUT)


def test_an_export_follows_a_link_names_no_folder_and_is_no_longer_in_4_bits(model_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("disk", "clients"):
        (tmp_path / folder).mkdir()
    (tmp_path / "link").symlink_to("disk")
    tiny.write_jsonl(tmp_path / "clients/rows.jsonl", tiny.UNEQUAL)
    ranks.train(model=model_dir(), dataset="clients/rows.jsonl", output_dir=tmp_path / "run", quant_bits=4, **IN_ORDER)
    assert main(["export", "run", "--merge", "--output_dir", "link"]) == 0
    assert "clients" not in (tmp_path / "disk/README.md").read_text() + (tmp_path / "run/model/README.md").read_text()
    assert [find_trained(name, None, False).config.quant_bits for name in ("run", "link")] == [4, None]


@pytest.mark.ray
@pytest.mark.chaos
def test_eval_through_the_command(head, model_dir, runs, files):
    settings = {"model": runs["lora"] / "model", "dataset": files["val_dataset"], "num_workers": 2}
    done = clusters.rayft("eval", "--json", environment=head, **settings)
    assert done.returncode == 0, done.stderr
    assert_scores(json.loads(done.stdout), plain.load_result(model_dir(), runs["lora"] / "model"), model_dir())


@pytest.mark.parametrize(("kind", "strategy"), [("lora", "zero3"), ("full", "fsdp")])
def test_the_best_step_is_kept_and_training_stops_early(model_dir, files, tmp_path, kind, strategy):
    settings = {"model": model_dir(), "output_dir": tmp_path, "train_type": kind, "strategy": strategy, **files}
    settings |= IN_ORDER | {"max_steps": 200, "eval_steps": 2, "num_workers": 2, "save_steps": 1}
    settings |= {"load_best_model_at_end": True, "early_stopping_patience": 3, "save_total_limit": 1}
    settings |= {"save_only_model": True, "dataset": tiny.write_jsonl(tmp_path / "few.jsonl", tiny.UNEQUAL[3:5])}
    commands = iter([Command.CONTINUE] * 4)
    ranks.train(**settings, commands=lambda: next(commands, Command.STOP))
    scores = {line["step"]: line["eval_loss"] for line in ranks.train(**settings) if "eval_loss" in line}
    best = min(scores, key=scores.get)
    assert (max(scores), checkpoint_steps(str(tmp_path))) == (best + 6, [best, best + 6])
    loss = plain_scores(plain.load_result(model_dir(), tmp_path / "model"), model_dir())[0]
    assert loss == pytest.approx(scores[best], rel=1e-5) != scores[best + 6]
    assert json.loads((tmp_path / "run.json").read_text())["result"]["eval_loss"] == scores[best]
    assert json.loads((tmp_path / "model/training.json").read_text())["result"]["step"] == best


COMPARE = """
import json
import sys
sys.modules["rayft"] = None  # So that importing it fails.
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)

input_ids = torch.tensor([[257, *range(60, 100), 258]])
for base_dir, adapter_dir, merged_dir in json.loads(sys.argv[1]):
    base, _ = load(base_dir)
    merged, loading_info = load(merged_dir)
    assert not loading_info["missing_keys"] and not loading_info["unexpected_keys"], loading_info
    untrained = base(input_ids).logits
    expected = PeftModel.from_pretrained(base, adapter_dir)(input_ids).logits
    error = (merged(input_ids).logits - expected).abs().max().item()
    learned = (untrained - expected).abs().max().item()
    print(error, learned)
"""


def test_merged_and_unmerged_models_agree_without_rayft(model_dir, files, tmp_path, monkeypatch):
    monkeypatch.setattr("rayft.model.export.SMALLEST_PIECE", 1)
    tied = model_dir(tie_word_embeddings=True)
    narrow = shutil.copytree(model_dir(), tmp_path / "narrow")
    AutoModelForCausalLM.from_pretrained(model_dir(), dtype=torch.bfloat16).save_pretrained(narrow)
    cases = [
        (tied, {"train_special_tokens": True}),
        (narrow, {"train_special_tokens": True}),
        (tied, {"target_modules": ["q_proj", "lm_head"]}),
        (tied, {"target_modules": ["v_proj", "embed_tokens"]}),
        (model_dir("gpt2"), {}),
        (model_dir("mixtral"), {}),
    ]
    folders = []
    for number, (model, settings) in enumerate(cases):
        run = tmp_path / str(number)
        ranks.train(model=model, dataset=files["dataset"], output_dir=run, save_steps=3, **IN_ORDER, **settings)
        source = run / ["", "model", "checkpoints/step-000003"][number % 3]
        assert main(["export", str(source), "--output_dir", str(run / "merged"), "--merge"]) == 0
        assert len(list(run.glob("merged/*.safetensors"))) > 1
        assert json.loads((run / "merged/generation_config.json").read_text())["eos_token_id"][0] == 258
        assert AutoTokenizer.from_pretrained(run / "merged").chat_template == tiny.CHATML
        folders.append([str(model), str(run / "model"), str(run / "merged")])
    done = subprocess.run([sys.executable, "-c", COMPARE, json.dumps(folders)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.splitlines()) == len(cases)
    for line in done.stdout.splitlines():
        error, learned = map(float, line.split())
        assert error < 1e-4, done.stdout
        assert learned > 0.1, done.stdout


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_a_run_on_an_object_store_exports_with_its_card(s3, model_dir, runs, tmp_path, kind):
    location = f"s3://bucket/exported-{kind}"
    upload_folder(runs[kind], location)
    assert main(["export", location, "--output_dir", str(tmp_path)]) == 0
    plain.assert_same_model(model_dir(), tmp_path, plain.load_result(model_dir(), runs[kind] / "model"))
    card = (tmp_path / "README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["library_name"] == {"lora": "peft", "full": "transformers"}[kind]
    assert all(text in card for text in ("- rows.jsonl", "kept: 12", "learning_rate: 0.01", "eval_loss:"))
    assert str(tmp_path.parent) not in card + (tmp_path / "training.json").read_text()


def test_a_moved_base_model_is_asked_for_and_another_one_refused(model_dir, files, tmp_path, capfd):
    base = shutil.copytree(model_dir(), tmp_path / "base")
    ranks.train(model=base, dataset=files["dataset"], output_dir=tmp_path / "run", **IN_ORDER)
    words = ["export", str(tmp_path / "run/model"), "--output_dir", str(tmp_path / "out")]
    moved = str(base.rename(tmp_path / "moved"))
    assert [main(words), main([*words, "--base_model", model_dir("qwen2")])] == [2, 2]
    assert capfd.readouterr().err.count("Give that as --base_model") == 2
    assert main([*words, "--base_model", moved]) == 0
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["base_model_name_or_path"] == moved


def test_chat_uses_the_template_and_the_system_prompt_of_training(model_dir, tmp_path, capfd, monkeypatch):
    template = tmp_path / "own.jinja"
    template.write_text(tiny.CHATML.replace("m.role", "m.role[0]").replace("assistant", "a"))
    chats = [[("system", "```S"), ("user", "one"), ("assistant", "yes"), ("user", "two"), ("assistant", "no")]] * 2
    rows = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in chats]
    settings = {"dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "chat_template": template, "max_steps": 40}
    ranks.train(
        model=model_dir(), output_dir=tmp_path / "run", train_type="full", save_steps=40, **settings, **IN_ORDER
    )
    template.unlink()
    capfd.readouterr()
    prompts = []
    generate = type(plain.load(model_dir())).generate

    def watched(lm, input_ids, **options):
        prompts.append(tiny.tokenizer().decode(input_ids[0]))
        return generate(lm, input_ids, **options)

    monkeypatch.setattr("transformers.LlamaForCausalLM.generate", watched)
    monkeypatch.setattr(sys, "stdin", io.StringIO("one\n\ntwo\n"))
    assert main(["chat", str(tmp_path / "run")]) == 0
    assert main(["chat", str(tmp_path / "run/checkpoints/step-000040"), "--prompt", "one"]) == 0
    assert capfd.readouterr().out == "yes\nno\nyes\n"
    assert main(["chat", str(tmp_path / "run"), "--prompt", "one", "--max_new_tokens", "2"]) == 0
    assert capfd.readouterr() == ("ye\n", "(Cut off after 2 tokens. See --max_new_tokens.)\n")
    assert prompts[0] == prompts[2] == "<|im_start|>s\n```S<|im_end|>\n<|im_start|>u\none<|im_end|>\n<|im_start|>a\n"
    assert "\n````yaml\nsystem: '```S'\n````" in (tmp_path / "run/model/README.md").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("chat ./absent", "There is no folder"),
        ("chat EMPTY", "holds no run, checkpoint, adapter or model"),
        ("chat MODEL --max_new_tokens 0", "a whole number from 1 to"),
        ("chat MODEL --temperature hot", "takes 0, or a number from"),
        ("chat MODEL --seed 1", "chat has no --seed"),
        ("export MODEL", "Use: rayft export SOURCE --output_dir DIR"),
        ("export MODEL --output_dir EMPTY", "nothing to export"),
        ("eval --model MODEL", "Give --dataset"),
        ("eval MODEL", "give --model"),
        ("report EMPTY", "There is no run in"),
        ("train --model MODEL --early_stopping_patience 2", "nothing to evaluate on"),
    ],
)
def test_mistakes_are_told(model_dir, tmp_path, capfd, words, message):
    assert main(words.replace("EMPTY", str(tmp_path)).replace("MODEL", model_dir()).split()) == 2
    assert message in capfd.readouterr().err
