"""Usage: compare.py PYTHON. Trains SmolLM2, and loads the results in that environment, which has transformers 4.

It fails unless the adapter and the merged model give rayft's loss there, with their own tokenizer files.
"""

import json
import math
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HERE = Path(__file__).parent
TOLERANCE = 1e-4


def rayft(*words):
    subprocess.run([sys.executable, "-m", "rayft", *map(str, words)], check=True)


def plain_loss(python, result, rows):
    # -I keeps the working folder and PYTHONPATH out, where rayft may be.
    command = [python, "-I", HERE / "plain_loss.py", result, rows]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def compare(python, folder):
    lines = (HERE.parents[1] / "jobs/quickstart.jsonl").read_text().splitlines(keepends=True)
    training = folder / "training.jsonl"
    held_out = folder / "held_out.jsonl"
    training.write_text("".join(lines[:16]))
    held_out.write_text("".join(lines[-8:]))
    run = folder / "run"
    rayft(
        *("train", "--model", MODEL, "--output_dir", run, "--dataset", training, "--val_dataset", held_out),
        *("--global_batch_size", 4, "--learning_rate", 1e-3, "--torch_dtype", "float32", "--eval_on_start"),
    )
    rayft("export", run, "--merge", "--output_dir", folder / "merged")

    metrics = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    evaluations = [line for line in metrics if "eval_loss" in line]
    untrained = evaluations[0]["eval_loss"]
    wanted = evaluations[-1]["eval_loss"]
    print(f"rayft    {wanted:.6f} over {evaluations[-1]['eval_label_tokens']} tokens; before training {untrained:.6f}")
    assert untrained - wanted > 0.1, "Training changed too little to tell the result from its base."
    for name, result in (("adapter", run / "model"), ("merged", folder / "merged")):
        found = plain_loss(python, result, held_out)
        print(f"{name:8} {found['loss']:.6f} over {found['label_tokens']} tokens, with {found['versions']}")
        assert math.isclose(found["loss"], wanted, rel_tol=TOLERANCE), f"The {name} result has another loss."


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        compare(sys.argv[1], Path(scratch))
