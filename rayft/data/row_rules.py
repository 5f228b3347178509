"""All that a tokenizer actor is told: the model's tokenizer, and the settings by which rows become examples."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from rayft.config.objectives import Feedback
from rayft.data.chat import ChatTemplate
from rayft.data.columns import Renames
from rayft.data.formats import Reading, read_row
from rayft.data.images.files import ImageRules
from rayft.data.images.processor import ProcessorSpec
from rayft.data.images.references import HAS_IMAGE, MISTAKES
from rayft.data.rows import BadRow


@dataclass(frozen=True)
class TokenizerSpec:
    """What an actor needs of `AutoTokenizer`, which would cost it seconds and hundreds of MB to import."""

    tokenizer_json: str
    templates: dict[str, str]
    variables: dict[str, str]
    # The ids around a document.
    begin_ids: list[int]
    end_ids: list[int]
    # The tokens at which the model's own generation settings stop.
    declared_stops: list[str]
    # Tokens that this tokenizer would spell out if they stood in a message.
    sanitized: list[str]
    embedding_rows: int
    date: datetime
    # True only if `FastTokenizer` made the same examples from the start-up sample.
    use_fast_tokenizer: bool = False
    # None for a run without images.
    processor: ProcessorSpec | None = None

    def chat_template(self, added_tokens: Collection[str], kwargs: dict[str, Any]) -> ChatTemplate:
        return ChatTemplate(
            self.templates,
            special_tokens=self.variables,
            kwargs=kwargs,
            date=self.date,
            added_tokens=added_tokens,
            declared_stops=self.declared_stops,
            image_text=self.processor.placeholder if self.processor and not self.processor.takes_parts else None,
        )


@dataclass(frozen=True)
class RowRules:
    """The settings that decide what examples a row gives."""

    max_length: int
    truncation: str = "delete"
    system: str | None = None
    renames: Renames = ()
    # For the rows that do not give these themselves.
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    train_on_prompt: bool | str = False
    mask_history: bool = False
    raw_completions: bool = False
    feedback: Feedback = Feedback.NONE
    # None for a run without images, whose rows with one are told why.
    images: ImageRules | None = None
    why_no_images: str = "the model takes none"

    def read(self, value: Any) -> Reading:
        return self.read_with(read_row, value, self.renames, self.feedback)

    def read_with(self, reader: Callable[..., Reading], *arguments: Any) -> Reading:
        """Without `images`, a row that has one is rejected for that, whatever else is wrong with it."""
        try:
            reading = reader(*arguments)
        except BadRow as error:
            if self.images or error.reason not in MISTAKES:
                raise
            raise BadRow(HAS_IMAGE, self.why_no_images) from None
        if not self.images and reading.may_have_images and reading.references:
            raise BadRow(HAS_IMAGE, self.why_no_images)
        return reading
