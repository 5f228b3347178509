"""Converts OpenAI and ShareGPT messages to the one format that chat templates expect."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rayft.data.images.references import IMAGES, MARK, MISPLACED, attach_images, references_in
from rayft.data.marks import UNKNOWN_MARK, UNSUPPORTED_WEIGHT, Piece, is_about_the_loss, pieces_by_range, weight_of
from rayft.data.parsing import as_list, as_text, lower_keys, parse_if_text
from rayft.data.parts import REFUSED_MEDIA, joined, read_parts, text_and_images
from rayft.data.roles import role_of
from rayft.data.rows import BadRow
from rayft.data.tools import tool_calls

Message = dict[str, Any]

_CONTENT_KEYS = ("content", "value", "text")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CALL_KEYS = ("tool_calls", "function_call")
_IMAGE_KEYS = ("images", "image")
_KEYS_OF_ANSWERS = {"role", "from", *_CONTENT_KEYS, *_REASONING_KEYS, *_CALL_KEYS}
_KEYS_OF_OTHERS = {"role", "from", *_CONTENT_KEYS, *_IMAGE_KEYS, "name", "tool_call_id"}


class TurnWeights(NamedTuple):
    """The factor for a turn's loss, and the further factors of its reasoning and its content, if they differ."""

    whole: float = 1.0
    reasoning: tuple[Piece, ...] = ()
    content: tuple[Piece, ...] = ()


@dataclass
class Conversation:
    messages: list[Message] = field(default_factory=list)
    # The indices of the assistant's messages that are trained on.
    learned: list[int] = field(default_factory=list)
    # By position in `learned`, for the turns that have any weight but 1.
    weights: dict[int, TurnWeights] = field(default_factory=dict)
    tools: list[dict[str, Any]] | None = None
    # Texts that the answers rest on. Each has a text, and may have a title.
    documents: list[dict[str, Any]] = field(default_factory=list)
    # The row's own chat_template_kwargs.
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    has_masked_answer: bool = False
    has_image_parts: bool = False
    # Whether the row had no list of messages.
    is_from_texts: bool = True
    # What the row has and the model does not see, by its column or key.
    unused: dict[str, Any] = field(default_factory=dict)

    def say(self, role: str, content: str, learn: bool = True, **extras: Any) -> None:
        """Appends one message."""
        if role == "assistant" and learn:
            self.learned.append(len(self.messages))
        self.messages.append({"role": role, "content": content, **extras})

    def extend(self, turns: Any, column: str, learn: bool = True) -> None:
        """Appends the messages that a row has in `column`."""
        self.is_from_texts = False
        for turn in as_objects(turns, column):
            turn = lower_keys(turn)
            role = role_of(turn)
            if role is None:
                raise _without_known_role(turn)
            # Most messages have no more than these two keys.
            is_plain = len(turn) == 2 and type(turn.get("content", turn.get("value"))) is str
            if is_plain and role != "call":
                self.say(role, _content_of(turn), learn)
            else:
                self._add_turn(role, turn, learn)

    def last_question(self, before: int) -> int | None:
        """The index of the user's last message before that index."""
        questions = (index for index in reversed(range(before)) if self.messages[index]["role"] == "user")
        return next(questions, None)

    def learn_only_last_answer(self) -> None:
        self.learn_from(max(self.learned, default=0))

    def learn_from(self, first_message: int) -> None:
        """The answers before it become a part of the prompt."""
        dropped = sum(index < first_message for index in self.learned)
        self.weights = {place - dropped: weights for place, weights in self.weights.items() if place >= dropped}
        self.learned = self.learned[dropped:]

    def keep_first(self, count: int) -> None:
        """Drops all later messages."""
        del self.messages[count:]
        self.learned = [index for index in self.learned if index < count]
        self.weights = {place: weights for place, weights in self.weights.items() if place < len(self.learned)}

    def _add_turn(self, role: str, turn: dict[str, Any], learn: bool) -> None:
        for kind in REFUSED_MEDIA:
            if turn.get(kind) or turn.get(f"{kind}s"):
                raise BadRow(f"has {kind}", "in a message")
        used_keys = _KEYS_OF_ANSWERS if role == "assistant" else _KEYS_OF_OTHERS
        self.unused |= {key: turn[key] for key in turn if key not in used_keys and not is_about_the_loss(key)}
        content = _content_of(turn)
        if role == "call":
            self._add_calls(content, weight_of(turn) if learn else 0, learn)
        elif role == "assistant":
            self._add_answer(turn, learn)
        elif content is None and role != "system":
            raise BadRow("malformed messages", f"a {role} message has no content")
        else:
            self._add_question(role, turn)

    def _add_question(self, role: str, turn: dict[str, Any]) -> None:
        """Or any other message that is not the assistant's."""
        extras: Message = {key: turn[key] for key in ("name", "tool_call_id") if key in turn}
        text, images = text_and_images(_content_of(turn))
        own_images = references_in(_first_filled(turn, _IMAGE_KEYS), "a message")
        if own_images and MARK not in text:
            text = MARK * len(own_images) + text
        if images:
            extras[IMAGES] = images
            self.has_image_parts = True
        self.say(role, text, **extras)
        if own_images:
            attach_images(self.messages[-1:], own_images, "the message", may_prepend=False)
            self.has_image_parts = True

    def _add_answer(self, turn: dict[str, Any], learn: bool) -> None:
        parts = read_parts(_content_of(turn))
        if parts.images or _first_filled(turn, _IMAGE_KEYS):
            raise BadRow(MISPLACED, "an answer has an image; a model learns only text")
        content = joined(parts.text)
        reasoning = as_text(_first_filled(turn, _REASONING_KEYS), "reasoning")
        if reasoning and parts.reasoning and reasoning.strip() != joined(parts.reasoning).strip():
            raise BadRow("two reasonings", "an answer has a reasoning part and another text as its reasoning; keep one")
        if reasoning and not parts.reasoning:
            parts.reasoning = [Piece(reasoning, 1.0)]
        by_range = pieces_by_range(turn, content)
        if by_range and any(piece.weight != 1 for piece in parts.text):
            raise BadRow(UNKNOWN_MARK, "an answer has marks on its parts and train_detail; keep one")
        parts.text = by_range or parts.text

        extras: Message = {}
        if joined(parts.reasoning).strip():
            extras["reasoning_content"] = joined(parts.reasoning)
        calls = tool_calls(_first_filled(turn, _CALL_KEYS) or []) + tool_calls(parts.calls)
        if calls:
            extras["tool_calls"] = calls

        pieces = [piece for piece in parts.reasoning + parts.text if piece.text.strip()]
        weights = TurnWeights(weight_of(turn))
        if any(piece.weight != 1 for piece in pieces):
            weights = TurnWeights(weights.whole, tuple(parts.reasoning), tuple(parts.text))
        is_all_masked = bool(pieces) and not calls and not any(piece.weight for piece in pieces)
        self._answer(content, TurnWeights(0.0) if is_all_masked else weights, learn, extras)

    def _answer(self, content: str, weights: TurnWeights, learn: bool, extras: Message) -> None:
        is_learned = learn and weights.whole > 0
        self.has_masked_answer |= learn and not is_learned
        if is_learned and weights != TurnWeights():
            self.weights[len(self.learned)] = weights
        self.say("assistant", content, is_learned, **extras)

    def _add_calls(self, calls: Any, weight: float, learn: bool) -> None:
        """ShareGPT gives calls turns of their own. To a template they belong to the assistant's turn before them."""
        if self.messages and self.messages[-1]["role"] == "assistant":
            last_is_learned = self.learned[-1:] == [len(self.messages) - 1]
            last_weight = self.weights.get(len(self.learned) - 1, TurnWeights()).whole if last_is_learned else 0
            if weight != last_weight:
                raise BadRow(UNSUPPORTED_WEIGHT, "a call and the text before it are one turn, and need one weight")
        else:
            self._answer("", TurnWeights(weight), learn, extras={})
        self.messages[-1].setdefault("tool_calls", []).extend(tool_calls(calls))


def as_objects(value: Any, column: str) -> list[dict[str, Any]]:
    """The items of a list. The list, or each item, may be JSON text."""
    objects = []
    for item in as_list(value, column):
        if isinstance(item, str) and item.startswith("{"):
            item = parse_if_text(item, column)
        if not isinstance(item, dict):
            raise BadRow("malformed messages", f"an item of {column} is not an object")
        objects.append(item)
    return objects


def _content_of(turn: dict[str, Any]) -> Any:
    return turn.get("content", turn.get("value", turn.get("text")))


def _first_filled(turn: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((turn[key] for key in keys if turn.get(key)), None)


def _without_known_role(turn: dict[str, Any]) -> BadRow:
    alias = turn.get("role", turn.get("from"))
    if alias is None:
        return BadRow("malformed messages", f"a message has no role or from, only: {', '.join(turn)}")
    return BadRow("unknown role", f"{alias!r}; use system, user, assistant or tool")
