"""Image files as people have them, and the places that they are read from."""

import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from support import servers, stores, vlms
from support.image_rows import content_of, in_base64

from rayft import storage
from rayft.data.images import files
from rayft.data.images.decoding import decode, fitted_size
from rayft.data.images.files import ImageReader, ImageRules, read_again
from rayft.data.rows import BadRow
from rayft.errors import InputError, TrainingError

PICTURE = vlms.picture(0, (6, 4))
PNG = content_of(PICTURE)
ORIENTATION = 0x0112


def flat(mode, color):
    return Image.new(mode, (8, 8), color)


def reader(**rules):
    return ImageReader(ImageRules(**{"working_dir": "/"} | rules))


def rejection(reference, data_file="/data/rows.jsonl", **rules):
    with pytest.raises(BadRow) as raised:
        reader(**rules).open(reference, data_file)
    return raised.value


@pytest.mark.parametrize(
    ("content", "color"),
    [
        (content_of(flat("RGB", (200, 30, 90)), "JPEG"), (200, 30, 90)),
        (content_of(flat("RGB", (200, 30, 90)), "WEBP", lossless=True), (200, 30, 90)),
        (content_of(flat("L", 70), "JPEG"), (70, 70, 70)),
        (content_of(flat("1", 1)), (255, 255, 255)),
        (content_of(flat("I;16", 70 * 256)), (70, 70, 70)),
        (content_of(flat("CMYK", (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (content_of(flat("RGBA", (0, 0, 0, 0))), (255, 255, 255)),
        (content_of(flat("RGBA", (0, 0, 255, 128)), "WEBP", lossless=True), (127, 127, 255)),
        (content_of(flat("LA", (0, 0))), (255, 255, 255)),
        (content_of(flat("P", 0), transparency=0), (255, 255, 255)),
    ],
    ids=["jpeg", "webp", "grey", "bits", "16 bits", "cmyk", "clear", "half clear", "clear grey", "palette"],
)
def test_an_image_is_what_a_person_sees(content, color):
    image = decode(content, "x")
    assert image.mode == "RGB"
    assert np.abs(np.asarray(image, int) - color).max() <= 2


@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_exif_turns_an_image_upright(kind, orientation, turns):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    image = decode(content_of(PICTURE, kind, exif=exif, lossless=True), "x")
    assert np.array_equal(image, np.rot90(np.asarray(PICTURE), turns))


def png_that_claims(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "broken image"),
        (b"<html>Not found</html>", "broken image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "broken image"),
        (content_of(vlms.picture(0, (64, 64)), "JPEG")[:900], "broken image"),
        (content_of(vlms.picture(0, (64, 64)))[:900], "broken image"),
        (png_that_claims(9000, 9000), "image too large"),
        (png_that_claims(10**5, 10**5), "image too large"),
    ],
    ids=["empty", "html", "postscript", "half a jpeg", "half a png", "large", "huge"],
)
def test_a_bad_file_is_rejected_by_its_name(tmp_path, content, reason):
    (tmp_path / "bad.png").write_bytes(content)
    error = rejection("bad.png", str(tmp_path / "rows.jsonl"))
    assert error.reason == reason
    assert str(tmp_path / "bad.png") in error.detail


@pytest.mark.parametrize(
    "name", ["absent.png", ".", "pipe", "a\0b", "x" * 5000, "\ud800", "ftp://host/a.png", "s3://b/k?x=1"]
)
def test_what_is_no_file_is_missing(tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    assert rejection(name, str(tmp_path / "rows.jsonl")).reason == "missing image"


def test_a_path_starts_at_the_data_file_or_at_the_image_folder(tmp_path):
    (tmp_path / "all").mkdir()
    (tmp_path / "data").mkdir()
    (tmp_path / "all/a b.png").write_bytes(PNG)
    found = [
        reader(working_dir=str(tmp_path)).open("../all/a b.png", "data/rows.jsonl"),
        reader(working_dir=str(tmp_path / "all")).open("a b.png", "rows.jsonl"),
        reader(folder=str(tmp_path / "all")).open("a b.png", "s3://elsewhere/rows.jsonl"),
        reader().open(f"file://{tmp_path}/all/a b.png", "rows.jsonl"),
        reader().open(f"data:image/png;base64,{in_base64(PNG)}", "rows.jsonl"),
    ]
    assert [read_again(file) for file in found] == [PNG] * 5
    assert {(file.digest, file.size) for file in found} == {(found[0].digest, (6, 4))}


def test_an_image_that_changes_or_goes_ends_the_run(tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(PNG)
    file = reader().open(str(path), "rows.jsonl")
    path.write_bytes(content_of(vlms.picture(1, (6, 4))))
    with pytest.raises(TrainingError, match=r"a\.png has changed"):
        read_again(file)
    path.unlink()
    with pytest.raises(TrainingError, match="can no longer be read"):
        read_again(file)


def test_on_a_store_an_outage_is_waited_for_and_rejects_no_row(gated_s3):
    storage.write("s3://bucket/pictures/a.png", PNG)
    data_file = "s3://bucket/pictures/rows/0.jsonl"
    gated_s3.fail(stores.BAD_GATEWAY, count=2)
    assert read_again(reader().open("../a.png", data_file)) == PNG
    assert gated_s3.failures == 2
    assert read_again(reader().open("s3://bucket/pictures//a.png", data_file)) == PNG
    assert "--image_folder" in rejection("b.png", data_file).detail
    gated_s3.fail(403)
    with pytest.raises(InputError, match=r"Cannot read s3://bucket/pictures/a\.png"):
        reader().open("s3://bucket/pictures/a.png", "rows.jsonl")


def test_an_address_is_fetched_only_on_request_and_its_token_is_not_shown(tmp_path, monkeypatch):
    monkeypatch.setattr(files.time, "sleep", lambda _: None)
    log = tmp_path / "requests"
    log.write_text("")

    def answer(path, query, headers):
        log.write_text(log.read_text() + path)
        is_first_try = log.read_text().count(path) == 1
        return (404, {}, b"") if path == "/gone" else (503, {}, b"") if is_first_try else (200, {}, PNG)

    with servers.serving(answer) as host:
        refusal = rejection(f"http://{host}/a?token=secret")
        assert "--fetch_image_urls" in refusal.detail
        assert not log.read_text()
        file = reader(fetches_urls=True).open(f"http://{host}/a?token=secret", "rows.jsonl")
        gone = rejection(f"http://user:secret@{host}/gone?token=secret", fetches_urls=True)
    assert read_again(file) == PNG
    assert log.read_text() == "/a/a/gone"
    assert "404" in gone.detail
    assert "secret" not in refusal.detail + file.name + gone.detail


@pytest.mark.parametrize(("size", "fitted"), [((10, 10), (10, 10)), ((40, 10), (20, 5)), ((10_000, 1), (100, 1))])
def test_max_pixels_keeps_the_shape(size, fitted):
    assert fitted_size(size, 100) == fitted
