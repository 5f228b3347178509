"""What the tokenizer makes: sequences of token ids with their labels and images, and examples of these."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

# The label of a token that is not learned, as in transformers.
IGNORE_INDEX = -100


class ImageFile(NamedTuple):
    """An image that was found to be whole."""

    # For display.
    name: str
    # Where it is, or its content if the row has brought that.
    source: str | bytes
    digest: bytes
    # Width and height, when it is upright.
    size: tuple[int, int]


class Images(NamedTuple):
    """Those of one sequence, and the positions of each one's tokens."""

    files: tuple[ImageFile, ...]
    spans: tuple[range, ...]

    @property
    def key(self) -> bytes:
        """Equal for the same images in the same order, wherever they stand."""
        return b"".join(file.digest for file in self.files)

    @property
    def carried_bytes(self) -> int:
        return sum(len(file.source) for file in self.files if isinstance(file.source, bytes))


def image_key(images: Images | None) -> bytes:
    return images.key if images else b""


def same_images_until(one: Images | None, other: Images | None, length: int) -> int:
    """How many of `length` equal tokens are also equal inputs. Different images have the same token ids."""
    if image_key(one) == image_key(other):
        return length
    return min([length, *(images.spans[0].start for images in (one, other) if images)])


class Sequence(NamedTuple):
    """Token ids, and for each whether it is a label. The first never is, since nothing predicts it.

    If some label has another weight than 1, `loss_mask` is float32 and holds the weights. Otherwise it is bool.
    """

    input_ids: np.ndarray
    loss_mask: np.ndarray
    images: Images | None = None


class Example:
    """Sequences that always stay in one micro-batch, in order. A chat is one sequence, and a preference pair two."""

    __slots__ = ("is_good", "sequences", "tokens")

    def __init__(self, *sequences: Sequence, is_good: bool = True) -> None:
        self.sequences = sequences
        # False for an answer that the model should learn to avoid. A pair has the chosen answer first.
        self.is_good = is_good
        # A plain loop, since the coordinator runs it for every example of the data and `sum` is slower.
        self.tokens = 0
        for sequence in sequences:
            self.tokens += len(sequence.input_ids)

    @property
    def longest_sequence(self) -> int:
        """The length that max_length limits."""
        return max([len(sequence.input_ids) for sequence in self.sequences])


def count_labels(examples: list[Example]) -> int:
    masks = [sequence.loss_mask for example in examples for sequence in example.sequences]
    return int(np.count_nonzero(np.concatenate(masks))) if masks else 0


def image_spans(examples: list[Example]) -> list[range]:
    sequences = [sequence for example in examples for sequence in example.sequences]
    return [span for sequence in sequences if sequence.images for span in sequence.images.spans]


def count_image_bytes(examples: list[Example]) -> int:
    """Of the images that travel with their rows."""
    return sum(
        sequence.images.carried_bytes for example in examples for sequence in example.sequences if sequence.images
    )


def count_chosen_labels(examples: list[Example]) -> int:
    """Without those of rejected and bad answers."""
    return sum(int(np.count_nonzero(example.sequences[0].loss_mask)) for example in examples if example.is_good)


def next_power_of_two(length: int) -> int:
    """The smallest power of two that is at least `length`."""
    return 1 << (length - 1).bit_length()
