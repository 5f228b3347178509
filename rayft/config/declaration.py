"""What is declared with each setting. Help, resuming, evaluation and the stored files all read it from here."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from pydantic import Field
from pydantic_core import PydanticUndefined

REQUIRED: Any = PydanticUndefined


class Group(Enum):
    """A heading in `--help`, and the commands that use its settings."""

    MODEL = ("Model", ("train", "plan", "eval", "predict", "inspect", "prepare"))
    ADAPTER = ("What is trained", ("train", "plan"))
    OBJECTIVE = ("Objective", ("train", "plan", "eval"))
    DATA = ("Data", ("train", "plan", "eval", "predict", "inspect", "prepare"))
    IMAGES = ("Images", ("train", "plan", "eval", "predict", "inspect", "prepare"))
    BATCH = ("Batches", ("train", "plan"))
    OPTIMIZER = ("Optimizer and schedule", ("train",))
    HARDWARE = ("Hardware", ("train", "plan", "eval"))
    CLUSTER = ("Cluster", ("train", "eval"))
    GENERATION = ("Generated answers", ("train", "eval", "predict"))
    EVALUATION = ("Evaluation during training", ("train",))
    CHECKPOINTS = ("Checkpoints", ("train",))
    OUTPUT = ("Output", ("train",))

    def __init__(self, title: str, commands: tuple[str, ...]) -> None:
        self.title = title
        self.commands = commands


class OnResume(Enum):
    """Whether a run may be resumed with another value."""

    MAY_CHANGE = auto()
    # It decides what is learned.
    FIXED = auto()
    # It names files. They may move, and their content must stay the same.
    SAME_CONTENT = auto()
    # It is about one launch, and is left out of the run's config.yaml.
    NOT_STORED = auto()


class OnEval(Enum):
    """Whether `rayft eval` and `rayft predict` take the value from the run that they are given."""

    OWN = auto()
    INHERITED = auto()
    # Only if no data is given, so that the run's own validation rows are used.
    INHERITED_WITH_DATA = auto()


@dataclass(frozen=True)
class Declaration:
    group: Group
    commands: tuple[str, ...]
    on_resume: OnResume
    on_eval: OnEval
    # How runs behaved before the setting existed.
    old_default: Any


def setting(
    default: Any,
    description: str,
    group: Group,
    on_resume: OnResume,
    *,
    on_eval: OnEval = OnEval.OWN,
    also_for: tuple[str, ...] = (),
    old_default: Any = PydanticUndefined,
    **limits: Any,
) -> Any:
    """A field of `Config`. `limits` are pydantic's, such as `ge`.

    `also_for` names commands that use it beside those of its group. Give `old_default` if runs from before the
    setting behaved unlike its default.
    """
    declaration = Declaration(
        group=group,
        commands=group.commands + also_for,
        on_resume=on_resume,
        on_eval=on_eval,
        old_default=default if old_default is PydanticUndefined else old_default,
    )
    field = Field(default, description=description, **limits)
    field.metadata.append(declaration)
    return field
