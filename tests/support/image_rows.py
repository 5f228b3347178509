"""Rows with images, and image files in many forms."""

import base64
import io

from support import tiny, vlms

SIZES = [(16, 16), (16, 16), (32, 12), (10, 30)]


def content_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def in_base64(content):
    return base64.b64encode(content).decode()


def chat(question, answer="ok", **columns):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}], **columns}


def questions(count):
    """Every fifth has no image, and every seventh has two."""
    rows = []
    for number in range(count):
        names = [
            f"{(number + shift) % len(SIZES)}.png" for shift in range(0 if number % 5 == 4 else 1 + (number % 7 == 3))
        ]
        rows.append(chat("<image>" * len(names) + f"question {number}?", f"answer {number % 3}", images=names))
    return rows


def write_data(folder, rows):
    """Beside the pictures 0.png to 3.png."""
    vlms.write_pictures(folder, SIZES)
    return tiny.write_jsonl(folder / "rows.jsonl", rows)
