"""Every command on a model that is trained on images, beside plain transformers."""

import base64
import io
import json
import re
import shutil

import pytest
import torch
from peft import PeftModel
from PIL import Image
from support import clusters, image_rows, plain, plain_images, ranks, resuming, tiny, vlms
from support.cases import slow
from support.image_rows import chat
from transformers import AutoModelForImageTextToText

from rayft.errors import InputError
from rayft.report.history import History
from rayft.report.page import write_page
from rayft.run.chat import Chat

ROWS = image_rows.questions(12)
NEW_TOKENS = 6
NOT_SPLIT = {"do_image_splitting": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    image_rows.write_data(folder, ROWS)
    return folder


@pytest.fixture(scope="module")
def run(vlm, folder, tmp_path_factory):
    output_dir = tmp_path_factory.mktemp("run")
    data = dict.fromkeys(["dataset", "val_dataset"], str(folder / "rows.jsonl"))
    training = {"global_batch_size": 4, "learning_rate": 1e-2, "train_projector": True, "save_steps": 2}
    metrics = {"metrics": ["exact_match"], "max_new_tokens": NEW_TOKENS}
    ranks.drive(model=vlm("idefics3"), output_dir=output_dir, processor_kwargs=NOT_SPLIT, **data, **training, **metrics)
    return output_dir


def stock_model(model, adapter=None):
    lm = AutoModelForImageTextToText.from_pretrained(model, attn_implementation="eager")
    return (PeftModel.from_pretrained(lm, adapter) if adapter else lm).eval()


def stock_answers(lm, processor_folder, family, folder, rows=ROWS):
    """The processor gets no settings but those in its files."""
    encoder = plain_images.Encoder(vlms.load_processor(processor_folder), vlms.FAMILIES[family].end_of_turn, folder)
    stop_id = encoder.processor.tokenizer.convert_tokens_to_ids(encoder.end_of_turn)
    answers = []
    for row in rows:
        inputs = encoder.inputs(encoder.with_parts(row["messages"][:-1], row["images"]), add_generation_prompt=True)
        with torch.no_grad():
            output = lm.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=stop_id)
        answers.append(encoder.processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    return answers


def with_large_weights(model, folder):
    """Then a wrong image or position changes the answer."""
    shutil.copytree(model, folder)
    lm = stock_model(model)
    for name, weight in lm.named_parameters():
        if weight.ndim == 2 and "embed" not in name:
            weight.data *= 4
    lm.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", slow("qwen2_5_vl"), slow("llava")])
def test_predict_gives_the_answers_of_plain_generate(vlm, folder, tmp_path, family):
    # With fewer slots than rows, later prompts find the tokens of an equal question on another image in the cache.
    rows = [*ROWS[:5], *(chat("a long and equal beginning <image>", images=[f"{n % 2}.png"]) for n in range(5))]
    model = with_large_weights(vlm(family), tmp_path / "model")
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    settings = {"max_new_tokens": NEW_TOKENS, "generation_batch_size": 3, "image_folder": str(folder)}
    _, lines = ranks.predict(tmp_path / "out.jsonl", model=model, dataset=dataset, **settings)
    wanted = stock_answers(stock_model(model), model, family, folder, rows)
    assert [line["prediction"] for line in lines] == wanted
    assert wanted[-1] != wanted[-2]
    assert [line.get("images", []) for line in lines] == [
        [str(folder / name) for name in row["images"]] for row in rows
    ]


@pytest.mark.ray
def test_predict_on_ray(vlm, folder, tmp_path, head):
    model = with_large_weights(vlm(), tmp_path / "model")
    settings = {"model": model, "dataset": folder / "rows.jsonl", "max_new_tokens": NEW_TOKENS, "num_workers": 1}
    done = clusters.rayft("predict", environment=head, output=tmp_path / "out.jsonl", **settings)
    assert done.returncode == 0, done.stderr
    wanted = stock_answers(stock_model(model), model, "qwen3_vl", folder)
    assert [line["prediction"] for line in tiny.read_jsonl(tmp_path / "out.jsonl")] == wanted


@pytest.mark.ray
@pytest.mark.chaos
def test_prepare_and_eval_on_ray(vlm, run, folder, tmp_path, head):
    data = {"model": vlm("idefics3"), "dataset": folder / "rows.jsonl", "processor_kwargs": json.dumps(NOT_SPLIT)}
    done = clusters.rayft("prepare", environment=head, **data, dataset_num_proc=2, output_dir=tmp_path / "prepared")
    assert done.returncode == 0, done.stderr
    last = tiny.read_jsonl(run / "metrics.jsonl")[-1]
    for data in ({"dataset": tmp_path / "prepared"}, {"metrics": "exact_match", "max_new_tokens": NEW_TOKENS}):
        done = clusters.rayft("eval", "--json", environment=head, model=run, **data)
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)["loss"] == pytest.approx(last["eval_loss"], rel=1e-4)


def test_the_result_and_its_merge_answer_alike_with_and_without_rayft(vlm, run, folder, tmp_path, command):
    wanted = stock_answers(stock_model(vlm("idefics3"), run / "model"), run / "model", "idefics3", folder)
    _, lines = ranks.predict(tmp_path / "out.jsonl", model=str(run), max_new_tokens=NEW_TOKENS)
    assert [line["prediction"] for line in lines] == wanted
    command("export", str(run), "--merge", output_dir=tmp_path / "merged")
    assert stock_answers(stock_model(tmp_path / "merged"), tmp_path / "merged", "idefics3", folder) == wanted
    command("export", str(next((run / "checkpoints").iterdir())), output_dir=tmp_path / "early")
    for result in (run / "model", tmp_path / "merged", tmp_path / "early"):
        assert not vlms.load_processor(result).image_processor.do_image_splitting
    assert "image-text-to-text" in (run / "model/README.md").read_text()

    options = {"max_new_tokens": NEW_TOKENS, "image": folder / "2.png", "prompt": "question 2?"}
    assert command("chat", str(run), **options).strip() == wanted[2].strip()


def test_eval_repeats_the_runs_last_evaluation_and_the_report_shows_its_images(run, tmp_path):
    history = History.read(str(run))
    summary = ranks.evaluate(model=str(run), compare_base=True)
    assert summary["loss"] == pytest.approx(history.evaluations[-1]["eval_loss"], rel=1e-5)
    assert summary["base"]["loss"] == pytest.approx(history.evaluations[0]["eval_loss"], rel=1e-5)
    write_page([history], str(tmp_path / "report.html"))
    assert {thumbnail.size for thumbnail in thumbnails_in(tmp_path / "report.html")} == set(image_rows.SIZES)


def thumbnails_in(page):
    found = re.findall(r'src="data:image/jpeg;base64,([^"]+)"', page.read_text())
    return [Image.open(io.BytesIO(base64.b64decode(text))) for text in found]


def test_a_chat_goes_on_after_a_bad_image(vlm, folder, model_dir):
    conversation = Chat(vlm("llava"), max_new_tokens=NEW_TOKENS)
    with pytest.raises(InputError, match=r"Missing image: .*9\.png"):
        conversation.ask("what?", images=[folder / "9.png"])
    with pytest.raises(InputError, match="Wrong count of images"):
        conversation.ask("<image><image>", images=[folder / "0.png"])
    [wanted] = stock_answers(stock_model(vlm("llava")), vlm("llava"), "llava", folder, ROWS[:1])
    assert conversation.ask("question 0?", images=[folder / "0.png"]).text == wanted.strip()
    with pytest.raises(InputError, match="takes no images"):
        Chat(model_dir()).ask("what?", images=[folder / "0.png"])


def test_inspect_counts_images_and_shows_them_in_a_page(vlm, tmp_path, command):
    rows = [chat("<script>alert(1)</script><image>", images=["2.png"]), *ROWS[3:6], chat("<image>", images=["9.png"])]
    settings = {"model": vlm(), "dataset": image_rows.write_data(tmp_path, rows), "page": tmp_path / "page.html"}
    report = json.loads(command("inspect", "--json", **settings))
    assert (report["images"], report["rejected"]) == (4, {"missing image": 1})
    assert "line 5" in report["first_rejected"]["missing image"]
    assert [image.size for image in thumbnails_in(settings["page"])] == [(32, 12), (10, 30), (16, 16), (16, 16)]
    assert "<script>" not in settings["page"].read_text()
    assert "2.png, 32 x 12, " in command("inspect", **settings)
    assert "would replace" in command("inspect", status=2, **settings | {"page": tmp_path / "0.png"})


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_prepared_data_needs_no_image_file_and_gives_the_same_steps(vlm, tmp_path, command, objective):
    rows = [row | {"rejected_response": "no"} if objective == "dpo" else row for row in ROWS]
    (tmp_path / "raw").mkdir()
    dataset = image_rows.write_data(tmp_path / "raw", rows)
    settings = {"model": vlm(), "objective": objective, "max_pixels": 200}
    wanted = ranks.train(**settings, **resuming.IN_ORDER, dataset=dataset, output_dir=tmp_path / "a")
    assert "--max_pixels 200" in command("prepare", **settings, dataset=dataset, output_dir=tmp_path / "prepared")
    shutil.rmtree(tmp_path / "raw")
    settings |= resuming.IN_ORDER | {"dataset": str(tmp_path / "prepared"), "output_dir": tmp_path / "b"}
    with pytest.raises(InputError, match="were prepared with --max_pixels 200"):
        ranks.train(**settings | {"max_pixels": None})
    plain.assert_same_steps(ranks.train(**settings), wanted)


def test_a_resumed_run_takes_the_same_steps_and_notices_another_image(vlm, tmp_path):
    settings = {"model": vlm(), "dataset": image_rows.write_data(tmp_path, image_rows.questions(20))}
    settings |= {"global_batch_size": 4, "split_dataset_ratio": 0.2, "train_vision_tower": True, "learning_rate": 1e-2}
    wanted = ranks.train(**settings, output_dir=tmp_path / "whole")
    settings["output_dir"] = tmp_path / "parts"
    ranks.train(**settings, commands=resuming.stop_after(2))
    original = (tmp_path / "0.png").read_bytes()
    shutil.copy(tmp_path / "1.png", tmp_path / "0.png")
    with pytest.raises(InputError, match=r"dataset was .* images"):
        ranks.train(**settings)
    (tmp_path / "0.png").write_bytes(original)
    lines = ranks.train(**settings, num_workers=2, strategy="fsdp")
    plain.assert_same_steps(lines, [line for line in wanted if "loss" in line])
    assert lines[-1]["eval_loss"] == pytest.approx(wanted[-1]["eval_loss"], rel=1e-4)


def test_a_run_from_before_images_goes_on_without_them(vlm, tmp_path):
    rows = [*(chat(f"text {number}") for number in range(11)), ROWS[0]]
    settings = {"model": vlm(), "dataset": image_rows.write_data(tmp_path, rows), "output_dir": tmp_path / "out"}
    ranks.train(**settings, global_batch_size=4, use_images=False, commands=resuming.stop_after(1))
    stored = json.loads((tmp_path / "out/run.json").read_text())
    for name in ("use_images", "max_pixels", "processor_kwargs", "fetch_image_urls", "train_projector"):
        del stored["identity"][name]
    (tmp_path / "out/run.json").write_text(json.dumps(stored))
    assert sum(line["examples"] for line in ranks.train(**settings, global_batch_size=4, max_pixels=99)) == 11


def test_settings_that_need_images_are_refused_without_them(vlm, model_dir, tmp_path):
    settings = {"dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", [chat("text")]), "output_dir": tmp_path / "out"}
    with pytest.raises(InputError, match="need rows with images"):
        ranks.planned_job(model=vlm(), train_projector=True, **settings)
    with pytest.raises(InputError, match="takes no images"):
        ranks.planned_job(model=model_dir(), use_images=True, **settings)


def test_a_recipe_gives_the_processor_typed_values(vlm, folder, tmp_path, command):
    (tmp_path / "recipe.yaml").write_text("processor_kwargs: {do_image_splitting: false, size: {longest_edge: 32}}")
    settings = {"model": vlm("idefics3"), "dataset": folder / "rows.jsonl"}
    from_recipe = command("inspect", str(tmp_path / "recipe.yaml"), "--json", **settings)
    assert from_recipe == command("inspect", "--json", "--processor_kwargs", json.dumps(NOT_SPLIT), **settings)
    assert from_recipe != command("inspect", "--json", **settings)


def test_predict_does_not_resume_on_other_images(vlm, tmp_path):
    settings = {"model": vlm("llava"), "dataset": image_rows.write_data(tmp_path, ROWS[:2]), "max_new_tokens": 1}
    _, lines = ranks.predict(tmp_path / "out.jsonl", **settings)
    assert ranks.predict(tmp_path / "out.jsonl", **settings)[1] == lines
    shutil.copy(tmp_path / "0.png", tmp_path / "1.png")
    with pytest.raises(InputError, match=r"Line 2 .* is for another prompt"):
        ranks.predict(tmp_path / "out.jsonl", **settings)


def test_a_full_result_keeps_its_max_pixels_as_the_base_of_another_run(vlm, folder, tmp_path):
    settings = {"dataset": str(folder / "rows.jsonl"), "train_type": "full"}
    ranks.drive(model=vlm("llava"), max_pixels=64, output_dir=tmp_path, **settings)
    assert ranks.prepare(model=str(tmp_path / "model"), **settings)[1].processor.max_pixels == 64
