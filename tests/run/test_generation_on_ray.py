"""`predict`, metrics and `sweep` through the real command."""

import json
import signal

import pytest
import yaml
from support import clusters, ranks, tiny
from support.generating import field, plain_answers, questions

from rayft import InputError
from rayft.cli import main
from rayft.run.sweep_files import read_stopped

pytestmark = pytest.mark.ray


def command(*words, **settings):
    return [clusters.BIN / "rayft", *words, *clusters.flags(settings)]


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


@pytest.mark.chaos
def test_predictions_outlast_a_killed_worker_and_a_killed_driver(head, model_dir, tmp_path):
    rows = questions(200)
    output = tmp_path / "answers.jsonl"
    settings = {"model": model_dir(), "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "output": output}
    settings |= {"max_new_tokens": 30, "generation_batch_size": 1}
    with clusters.running(command("predict", **settings, num_workers=1), head) as process:
        clusters.wait_for(lambda: count_lines(output) or process.poll() is not None, pause=0.01)
        [worker] = clusters.actors(head, "MapWorker")
        worker.kill()
        clusters.wait_for(lambda: count_lines(output) > 60 or process.poll() is not None, pause=0.01)
        process.kill()
    assert 60 < count_lines(output) < len(rows)

    settings["generation_batch_size"] = 4
    done = clusters.rayft("predict", "--json", environment=head, **settings, num_workers=2, metrics="chrf")
    assert done.returncode == 0, done.stderr
    assert "Resuming after" in done.stderr
    assert json.loads(done.stdout)["scored"] == {"chrf": len(rows)}
    lines = tiny.read_jsonl(output)
    assert field(lines, "line") == list(range(1, len(rows) + 1))
    assert field(lines, "prediction") == plain_answers(model_dir(), field(rows, "question"), 30)


@pytest.mark.chaos
def test_a_worker_that_cannot_load_the_model_says_why(head, tmp_path):
    model = tiny.save_model(tmp_path / "model", "llama")
    (tmp_path / "model/model.safetensors").write_bytes(b"damaged")
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", questions(3))
    done = clusters.rayft("predict", environment=head, model=model, dataset=dataset, output=tmp_path / "out.jsonl")
    assert done.returncode == 2
    assert done.stderr.startswith("error: Cannot load the weights")


@pytest.fixture
def recipe(model_dir, tmp_path):
    settings = {"model": model_dir(), "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.numbered(60))}
    settings |= {"split_dataset_ratio": 0.1, "global_batch_size": 4, "max_steps": 120, "eval_steps": 30}
    settings |= {"save_steps": 30, "output_dir": str(tmp_path / "sweep")}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(settings))
    return settings


@pytest.mark.timeout(600)
def test_a_sweep_outlives_a_failed_trial_and_stops_a_poor_one(head, recipe, tmp_path):
    words = [
        "sweep",
        tmp_path / "recipe.yaml",
        "--grid",
        "learning_rate=1e-2,1e30,1e-5",
        "--stop_poor_trials",
        "--json",
    ]
    done = clusters.rayft(*words, environment=head, max_concurrent_trials=1, metrics="chrf", max_new_tokens=4)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    outcomes = [(trial["values"]["learning_rate"], trial["status"], trial["steps"]) for trial in result["trials"]]
    assert outcomes == [(1e-2, "finished", 120), (1e-5, "stopped early", 30), (1e30, "failed", None)]
    assert "Lower --learning_rate" in result["trials"][2]["error"]
    assert "Validation chrf" in (tmp_path / "sweep/report.html").read_text()

    best = yaml.safe_load((tmp_path / "sweep/best.yaml").read_text())
    again = ranks.train(**best, output_dir=tmp_path / "again")
    assert again[-1]["eval_loss"] == pytest.approx(result["best"]["score"], rel=1e-5)

    assert read_stopped(str(tmp_path / "sweep")) == {result["trials"][1]["name"]}
    with (tmp_path / "sweep/best.yaml").open("a") as file:
        file.write("num_train_epochs: 7\n")
    with pytest.raises(InputError, match=r"holds best\.yaml"):
        read_stopped(str(tmp_path / "sweep"))


@pytest.mark.chaos
@pytest.mark.timeout(900)
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_sweep_that_was_killed_ranks_its_trials_as_single_runs_do(recipe, tmp_path, how):
    grid = ["--grid", "learning_rate=1e-3,1e-2", "lora_rank=2,8", "--max_steps", "400", "--save_steps", "77"]
    words = command("sweep", tmp_path / "recipe.yaml", *grid, "--json", address="local")
    with clusters.running(words) as process:
        clusters.wait_for(lambda: list(tmp_path.glob("sweep/*/checkpoints/*/checkpoint.json")), pause=0.01)
        process.send_signal(how)
        _, stderr = process.communicate(timeout=120)
    assert not list(tmp_path.glob("sweep/*/model"))
    if how == signal.SIGINT:
        assert "Run the same command to resume" in stderr
        assert any(int(folder.name[5:]) % 77 for folder in tmp_path.glob("sweep/*/checkpoints/*"))

    done = clusters.run(words)
    assert done.returncode == 0, done.stderr
    trials = json.loads(done.stdout)["trials"]
    singly = [
        ranks.train(**recipe | trial["values"] | {"max_steps": 400, "output_dir": tmp_path / trial["name"]})[-1]
        for trial in trials
    ]
    assert field(trials, "score") == pytest.approx(field(singly, "eval_loss"), rel=1e-5)
    assert field(singly, "eval_loss") == sorted(field(singly, "eval_loss"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "sweep needs --grid"),
        ("--grid lora_rank", "takes SETTING=VALUE,VALUE"),
        ("--grid lora_rank=8 --grid lora-rank=4", "lora_rank twice"),
        ("--grid lora_rnak=8", "Did you mean lora_rank?"),
        ("--grid lora_rank=8,0", "lora_rank must be"),
        ("--grid learning_rate=1e-4,0.0001", "learning_rate-0.0001 twice"),
        ("--grid output_dir=a,b", "the same for all trials"),
        ("--grid seed=" + ",".join(map(str, range(300))), "the limit is 256"),
        ("--grid seed=1,2 --split_dataset_ratio 0", "compares its trials on validation data"),
        ("--grid seed=1,2", "holds best.yaml, which this command would replace"),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_in_a_sweep(recipe, tmp_path, capfd, words, message):
    (tmp_path / "sweep").mkdir()
    (tmp_path / "sweep/best.yaml").write_text("mine: true\n")
    assert main(["sweep", str(tmp_path / "recipe.yaml"), *words.split()]) == 2
    assert message in capfd.readouterr().err
    assert [path.name for path in (tmp_path / "sweep").iterdir()] == ["best.yaml"]
