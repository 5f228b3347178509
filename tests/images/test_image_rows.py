"""The forms in which rows give images, and the examples that they become."""

import json
import shutil
from functools import cache

import datasets
import numpy as np
import pytest
from support import image_rows, plain_images, ranks, tiny, vlms
from support.image_rows import chat, content_of, in_base64

from rayft.config import Config
from rayft.data import blocks
from rayft.data.fetching import fetched
from rayft.data.images import setup
from rayft.data.images.processor import Processor
from rayft.data.rows import Origin
from rayft.data.sources.base import Record
from rayft.data.startup import open_data
from rayft.data.tokenization import Encoder
from rayft.data.windows import Window
from rayft.errors import InputError
from rayft.model.result_files import update_processor

PNG = content_of(vlms.picture(0, image_rows.SIZES[0]))
DATA_URL = f"data:image/png;base64,{in_base64(PNG)}"
WHAT = {"type": "text", "text": "what?"}
USUAL = chat("<image>what?", images=["0.png"])


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return image_rows.write_data(tmp_path_factory.mktemp("rows"), [USUAL])


@pytest.fixture(scope="module")
def encode(vlm, dataset):
    @cache
    def encoder(family, settings):
        data = open_data(Config(model=vlm(family), dataset=dataset, use_images=True, **json.loads(settings)))
        return Encoder(data.tokenizer_spec, data.rules)

    def encode(row, family="qwen3_vl", **settings):
        [encoded] = encoder(family, json.dumps(settings)).encode([Record(Origin(dataset, 1), row)])
        return encoded

    encode.processor = lambda family, **settings: Processor(
        encoder(family, json.dumps(settings)).tokenizer_spec.processor
    )
    return encode


def content(examples):
    sequences = [sequence for example in examples for sequence in example.sequences]
    return [(ids.tolist(), mask.tolist(), images and (images.key, images.spans)) for ids, mask, images in sequences]


def with_part(part, **columns):
    return chat([part, WHAT], **columns)


@pytest.mark.parametrize(
    "row",
    [
        chat("<image>what?", Images="0.png"),
        chat("<image>what?", images='["0.png"]'),
        chat("<image>what?", images=[{"bytes": PNG, "path": "elsewhere.png"}]),
        chat("<image>what?", images=[{"bytes": None, "path": "0.png"}], image=None),
        chat("<image>what?", images=[DATA_URL]),
        chat("<image>what?", images=[in_base64(PNG)]),
        chat("what?", image=PNG),
        {"question": "what?", "answer": "ok", "image_path": " 0.png"},
        {
            "conversations": [{"from": "human", "value": "<image>what?"}, {"from": "gpt", "value": "ok"}],
            "image": "0.png",
        },
        with_part({"type": "image", "text": None}, images=["0.png"]),
        with_part({"type": "image", "image": "0.png"}),
        with_part({"type": "image", "image": "0.png"}, image="0.png"),
        with_part({"type": "image", "path": "0.png", "url": ""}),
        with_part({"type": "image_url", "image_url": {"url": DATA_URL, "detail": "low"}}),
        with_part({"type": "input_image", "image_url": DATA_URL}),
        with_part({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": in_base64(PNG)}}),
        chat([{"image": {"format": "png", "source": {"bytes": in_base64(PNG)}}}, {"text": "what?"}]),
        {"messages": [{"role": "user", "content": "what?", "images": [in_base64(PNG)]}, USUAL["messages"][1]]},
        {
            "contents": [
                {"parts": [{"inlineData": {"mimeType": "image/png", "data": in_base64(PNG)}}, {"text": "what?"}]},
                {"role": "model", "parts": [{"text": "ok"}]},
            ]
        },
    ],
)
def test_every_form_gives_the_same_example(encode, row):
    encoded = encode(row)
    assert not encoded.reject
    assert content(encoded.examples) == content(encode(USUAL).examples)


@pytest.mark.parametrize(
    ("row", "reason", "detail"),
    [
        (chat("<image><image>what?", images=["0.png"]), "wrong count of images", "2 x <image>, and images has 1"),
        (chat("<image>what?", images=["0.png", "1.png"]), "wrong count of images", "1 x <image>, and images has 2"),
        (chat("what?", images=["0.png"]), "wrong count of images", """'{"images": "image"}'"""),
        (chat("<image>what?"), "wrong count of images", "the row has no image"),
        (chat("<image>what?", images=[]), "wrong count of images", "the row has no image"),
        (with_part({"type": "image"}), "wrong count of images", "the row has 0"),
        (with_part({"type": "image", "image": "0.png"}, image="1.png"), "wrong count of images", "their own images"),
        (chat("<image><|image_pad|>", images=["0.png"]), "wrong count of images", "<|image_pad|>"),
        (chat("<image>what?", images=["9.png"]), "missing image", "9.png"),
        (chat("<image>what?", images=[7]), "not an image", "7"),
        (chat("<image>" * 300, images=["0.png"] * 300), "too many images", "256"),
        (
            chat("<image>what?", images=[content_of(vlms.picture(0, (900, 2)))]),
            "image refused by the processor",
            "900 x 2",
        ),
        (chat("draw", "<image>", images=["0.png"]), "misplaced image", "an answer"),
        (chat("draw", [{"type": "image", "image": "0.png"}]), "misplaced image", "an answer"),
        ({"text": "a caption", "image": "0.png"}, "misplaced image", "give a prompt"),
        (chat("<image>what?", images=["0.png"], image="1.png"), "ambiguous columns", "--columns"),
        (chat("<video>what?", videos=["0.mp4"]), "has video", "videos"),
        (with_part({"type": "input_audio", "input_audio": {}}), "has audio", "input_audio"),
    ],
)
def test_a_bad_row_is_rejected_with_its_reason(encode, row, reason, detail):
    reject = encode(row).reject
    assert reject.reason == reason
    assert detail in reject.detail


def test_columns_can_put_images_before_a_text_that_has_no_mark(encode):
    encoded = encode(chat("what?", images=["0.png"]), columns={"images": "image"})
    assert content(encoded.examples) == content(encode(USUAL).examples)


@pytest.mark.parametrize(
    ("family", "settings", "in_the_call"),
    [
        ("idefics3", {"do_image_splitting": False}, False),
        ("qwen2_5_vl", {"min_pixels": 640}, False),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 4}, True),
    ],
)
def test_processor_kwargs_give_the_inputs_of_the_processor_that_has_them(
    encode, vlm, dataset, family, settings, in_the_call
):
    row = chat("a\n<image>\nb<image>", images=["2.png", "3.png"])
    [sequence] = encode(row, family, processor_kwargs=settings).examples[0].sequences
    stock = plain_images.encoder_of(vlm(family), dataset.rpartition("/")[0], **settings)
    wanted = stock.inputs(stock.with_parts(**row), processor_kwargs=dict(settings) if in_the_call else {})
    inputs = encode.processor(family, processor_kwargs=settings).process(sequence.images.files).inputs_for(sequence)
    assert {name: value.tolist() for name, value in inputs.items()} == {name: wanted[name].tolist() for name in wanted}
    assert len(sequence.input_ids) != encode(row, family).examples[0].tokens


@pytest.mark.parametrize("family", ["qwen3_vl", "llava"])
def test_max_pixels_scales_an_image_down(encode, family):
    large = vlms.picture(0, (64, 64))
    [sequence] = encode(chat("what?", image=content_of(large)), family, max_pixels=256).examples[0].sequences
    scaled = encode.processor(family, max_pixels=256).process(sequence.images.files)
    wanted = encode.processor(family).process_decoded([large.resize((16, 16))])
    assert np.array_equal(scaled.per_image["pixel_values"], wanted.per_image["pixel_values"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"processor_kwargs": {"do_spliting": False}}, "has no 'do_spliting'. It has: .*do_image_splitting"),
        ({"processor_kwargs": {"do_image_splitting": "no"}}, "processor_kwargs.*do_image_splitting"),
        ({"processor_kwargs": "[1]"}, "must be a JSON object"),
        ({"use_images": False}, "use_images is false"),
    ],
)
def test_bad_settings_are_refused_by_name(vlm, dataset, settings, message):
    with pytest.raises(InputError, match=message):
        config = Config(model=vlm("idefics3"), dataset=dataset, **settings)
        open_data(config).check(config)


@pytest.mark.parametrize("truncation", ["left", "right", "proportional"])
def test_truncation_keeps_an_image_whole_or_rejects_the_row(encode, truncation):
    outcomes = set()
    for before, after in [(0, 0), (0, 90), (90, 0), (20, 20), (45, 12), (9000, 0), (0, 9000)]:
        row = chat("a" * before + "<image>" + "b" * after, "c" * 9, images=["2.png"])
        for answer in ("c" * 9, "c" * 90):
            row["messages"][1]["content"] = answer
            encoded = encode(row, max_length=64, truncation_strategy=truncation)
            outcomes.add(encoded.reject.reason if encoded.reject else "kept")
            for example in encoded.examples:
                input_ids, _, images = example.sequences[0]
                whole = encode(chat("<image>", images=["2.png"])).examples[0].sequences[0]
                assert input_ids[images.spans[0]].tolist() == whole.input_ids[whole.images.spans[0]].tolist()
    assert outcomes == {"kept", "too long"}


def test_an_image_is_no_label_where_the_prompt_is_learned(encode):
    [sequence] = encode(USUAL, train_on_prompt=True).examples[0].sequences
    assert np.flatnonzero(~sequence.loss_mask).tolist() == [0, *sequence.images.spans[0]]


def test_rows_differ_by_their_images_and_come_back_whole_from_a_table(encode):
    rows = [encode(chat("<image>what?", images=[image])) for image in ("0.png", "1.png", PNG)] + [encode(chat("text"))]
    assert len({row.content_hash for row in rows}) == 4
    restored = blocks.table_to_rows(blocks.rows_to_table(rows))
    assert [row.examples[0].sequences[0].images for row in restored] == [
        row.examples[0].sequences[0].images for row in rows
    ]


def test_preferences_have_images_only_in_their_prompt(encode):
    question, answer = USUAL["messages"]
    row = {"chosen": [question, answer, question, answer], "rejected": [question, answer | {"content": "no"}]}
    assert encode(row | {"images": ["0.png"] * 2}, objective="dpo").reject
    row = {"prompt": "<image>?", "chosen": "a", "rejected": "b", "images": ["0.png"], "rejected_images": ["1.png"]}
    assert "rejected_images" in encode(row, objective="dpo").reject.detail


@pytest.mark.parametrize("kind", ["parquet", "dataset", "iterable"])
def test_images_of_the_datasets_library(vlm, encode, tmp_path, kind):
    table = datasets.Dataset.from_list([{"question": "what?", "answer": "ok", "image": vlms.picture(0, (16, 16))}])
    table.to_parquet(tmp_path / "rows.parquet")
    given = {"parquet": None, "dataset": table, "iterable": table.to_iterable_dataset()}[kind]
    data = open_data(Config(model=vlm(), dataset=[] if given else str(tmp_path / "rows.parquet")), dataset=given)
    [sequence] = data.samples[0].examples[0].sequences
    [wanted] = encode(USUAL).examples[0].sequences
    pixels = [
        Processor(data.processor).process(one.images.files).per_image["pixel_values"] for one in (sequence, wanted)
    ]
    assert np.array_equal(sequence.input_ids, wanted.input_ids)
    assert np.array_equal(*pixels)


def test_a_run_without_images_loads_no_processor_and_keeps_the_mark_as_text(vlm, tmp_path):
    data = open_data(Config(model=vlm(), dataset=tiny.write_jsonl(tmp_path / "rows.jsonl", [chat("the <image> tag")])))
    assert data.processor is None
    assert "the <image> tag" in data.tokenizer.decode(data.samples[0].examples[0].sequences[0].input_ids)
    [late] = Encoder(data.tokenizer_spec, data.rules).encode([Record(Origin("rows.jsonl", 2), USUAL)])
    assert late.reject[1:] == ("has image", "the start-up sample had none; give --use_images true")


def test_windows_with_images_are_small_and_that_changes_no_step(vlm, tmp_path, monkeypatch):
    settings = {"model": vlm(), "dataset": image_rows.write_data(tmp_path, image_rows.questions(60))}
    settings |= {"global_batch_size": 7, "num_train_epochs": 1.5}
    whole = ranks.steps(**settings)
    monkeypatch.setattr(setup, "_IMAGES_IN_A_WINDOW", 10)
    assert max(len(window.read()) for window in ranks.prepare(**settings)[1].train.windows(0)) <= 10
    assert [content(step.examples) for step in ranks.steps(**settings)] == [content(step.examples) for step in whole]


def test_a_processor_that_does_not_load_ends_the_run_unless_few_rows_need_it(vlm, tmp_path):
    model = shutil.copytree(vlm("llava"), tmp_path / "model")
    for path in model.glob("*processor_config.json"):
        path.write_text('{"processor_class": "LlavaProcessor", "image_processor_type": "Unknown"}')
    with pytest.raises(InputError, match=r"The processor of .* does not load"):
        open_data(Config(model=model, dataset=image_rows.write_data(tmp_path, [USUAL])))
    data = open_data(Config(model=model, dataset=image_rows.write_data(tmp_path, [USUAL, *[chat("text")] * 9])))
    assert any("have images are left out. The processor of" in warning for warning in data.warnings)


def test_the_sample_keeps_rare_images_and_few_of_many(vlm, tmp_path):
    def sampled_images(rows):
        data = open_data(Config(model=vlm(), dataset=image_rows.write_data(tmp_path, rows)))
        assert data.size().examples == pytest.approx(len(rows))
        return sum(bool(example.sequences[0].images) for example in data.samples[0].examples)

    assert sampled_images([*[chat("text")] * 1000, USUAL, USUAL]) == 2
    assert sampled_images([USUAL] * 1000) == 200


def test_the_parts_of_a_window_are_read_once_and_travel_with_their_own_rows(vlm, tmp_path, monkeypatch):
    monkeypatch.setattr(setup, "_IMAGES_IN_A_WINDOW", 10)
    data = open_data(Config(model=vlm(), dataset=image_rows.write_data(tmp_path, [USUAL] * 40)))
    reads = []
    read = Window.read
    monkeypatch.setattr(Window, "read", lambda window: reads.append(window) or read(window))
    tables = [blocks.window_to_table(window) for window in fetched(data.train.windows(0))]
    assert len(reads) == 1
    assert [len(blocks.table_to_window(table).read()) for table in tables] == [10] * 4


def test_a_size_wins_over_the_max_pixels_in_qwens_files(vlm, dataset, tmp_path):
    model = shutil.copytree(vlm("qwen2_5_vl"), tmp_path / "model")
    update_processor(model, {"min_pixels": 64, "max_pixels": 12_800})
    size = {"shortest_edge": 64, "longest_edge": 640}
    config = Config(model=model, dataset=dataset, processor_kwargs={"size": dict(size)})
    large = vlms.picture(0, (80, 80))
    grid = Processor(open_data(config).processor).process_decoded([large]).per_image["image_grid_thw"]
    assert grid.tolist() == [[1, 6, 6]]
    assert config.processor_kwargs == {"size": size}
    update_processor(model, config.processor_settings)
    assert vlms.load_processor(model).image_processor(large)["image_grid_thw"].tolist() == grid.tolist()


def test_a_template_that_ends_no_answer_still_teaches_the_end(dataset, tmp_path):
    """As LLaVA-1.5's."""
    model = vlms.save_vlm(tmp_path, "llava", template=vlms.LLAVA_TEMPLATE.replace("'</s>'", "' '"))
    data = open_data(Config(model=model, dataset=dataset))
    [(input_ids, loss_mask, _)] = data.samples[0].examples[0].sequences
    assert input_ids[0] == data.tokenizer.bos_token_id
    assert data.tokenizer.decode(input_ids[loss_mask]).replace(" ", "") == "ok</s>"
