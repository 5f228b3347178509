"""Puts the tokens of a row's images into its texts, and finds them again in its sequences."""

from __future__ import annotations

import re
from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from rayft.data.chat import Marked
from rayft.data.chat.checks import USE_OTHER_TEMPLATE
from rayft.data.examples import ImageFile, Images, Sequence
from rayft.data.images.files import ImageReader, ImageRules
from rayft.data.images.processor import Expansion, Processor, ProcessorSpec, find_spans
from rayft.data.images.references import IMAGES, MARK, WRONG_COUNT, Reference, images_of
from rayft.data.messages import Message
from rayft.data.rows import BadRow

# Each costs time and memory, before the row's length is known.
MOST_IMAGES = 256


class TextImages(NamedTuple):
    """The images of one text."""

    files: tuple[ImageFile, ...] = ()
    expansions: tuple[Expansion, ...] = ()


class ImagePlacer:
    def __init__(self, spec: ProcessorSpec, rules: ImageRules) -> None:
        self._spec = spec
        self._reader = ImageReader(rules)
        self.processor = Processor(spec)

    def check_messages(self, messages: list[Message]) -> None:
        """No text may hold what would be taken for an image."""
        placeholder = self._spec.placeholder
        for message in messages:
            content = message["content"]
            if IMAGES not in message and MARK in content and message["role"] != "assistant":
                raise BadRow(WRONG_COUNT, f"a message has {MARK}, and the row has no image")
            if placeholder in (content.replace(MARK, "") if IMAGES in message else content):
                raise BadRow(WRONG_COUNT, f"a message has the model's own token {placeholder}; only {MARK} marks one")

    def open(self, references: list[Reference], data_file: str) -> TextImages:
        if not references:
            return TextImages()
        if len(references) > MOST_IMAGES:
            raise BadRow("too many images", f"{len(references):,}; a row may have {MOST_IMAGES}")
        files = tuple(self._reader.open(reference, data_file) for reference in references)
        return TextImages(files, tuple(self.processor.expansions(tuple(file.size for file in files))))

    def expand(self, marked: Marked, messages: list[Message], needed: int, data_file: str) -> tuple[Marked, TextImages]:
        """The text shows the first images of the messages, and must show `needed` of them."""
        references = images_of(messages)
        places = list(re.finditer(re.escape(self._spec.placeholder), marked.text))
        if len(places) < needed:
            raise BadRow("template drops an image", USE_OTHER_TEMPLATE)
        if len(places) > len(references):
            raise BadRow(WRONG_COUNT, f"the rendered text has {len(places)} images, and the row {len(references)}")
        images = self.open(references[: len(places)], data_file)
        if not places:
            return marked, images

        first, *others = marked.text.split(self._spec.placeholder)
        texts = [expansion.text for expansion in images.expansions]
        text = first + "".join(image + after for image, after in zip(texts, others, strict=True))
        ends = [place.end() for place in places]
        shifts = list(accumulate((len(image) - len(self._spec.placeholder) for image in texts), initial=0))

        def moved(position: int) -> int:
            return position + shifts[bisect_right(ends, position)]

        spans = [(moved(start), moved(end)) for start, end in marked.spans]
        weights = tuple(part._replace(start=moved(part.start), end=moved(part.end)) for part in marked.weights)
        return Marked(text, spans, weights), images

    def attach(self, sequence: Sequence, images: TextImages) -> Sequence:
        """An image's tokens are never labels, also where the prompt is learned."""
        spans = find_spans(sequence.input_ids, list(images.expansions))
        if spans is None:
            cure = "they were made with other images, max_pixels or processor_kwargs"
            raise BadRow(WRONG_COUNT, f"the tokens are not those of the row's images; {cure}")
        is_text = np.ones(len(sequence.input_ids), bool)
        for span in spans:
            is_text[span.start : span.stop] = False
        if (sequence.input_ids[is_text] == self._spec.image_token_id).any():
            raise BadRow(WRONG_COUNT, "the row has tokens of an image, and no image for them")
        if not spans:
            return sequence
        return Sequence(sequence.input_ids, sequence.loss_mask * is_text, Images(files=images.files, spans=spans))
