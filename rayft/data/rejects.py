"""Decides when bad rows stop a run, and says why."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from rayft.data.lines import LineNumbers
from rayft.data.rows import LEFT_OUT, TOO_LONG, Reject, RowOutcomes
from rayft.errors import InputError

# The rejected fraction of fewer rows than this says little about the rest.
_ROWS_TO_JUDGE = 1000
_FIXES = {TOO_LONG: "Raise --max_length, or cut long rows with --truncation_strategy."}


@dataclass
class RowStats:
    """Counts the rows that were kept, truncated and rejected, in constant memory."""

    kept: int = 0
    truncated: int = 0
    reasons: Counter[str] = field(default_factory=Counter)
    # For each reason, the first row that this process saw.
    first: dict[str, Reject] = field(default_factory=dict)

    def __add__(self, other: RowStats) -> RowStats:
        return RowStats(
            kept=self.kept + other.kept,
            truncated=self.truncated + other.truncated,
            reasons=self.reasons + other.reasons,
            first=other.first | self.first,
        )

    def add(self, outcomes: RowOutcomes) -> None:
        self.kept += outcomes.kept
        self.truncated += outcomes.truncated
        for reject in outcomes.rejects:
            self.reasons[reject.reason] += 1
            self.first.setdefault(reject.reason, reject)

    @property
    def rejected(self) -> int:
        return self.reasons.total()

    @property
    def rows(self) -> int:
        return self.kept + self.rejected

    def by_reason(self) -> str:
        return ", ".join(f"{count:,} {reason}" for reason, count in self.reasons.most_common())

    @property
    def unusable(self) -> Counter[str]:
        """The rejects without those that the data itself asks to leave out."""
        return Counter({reason: count for reason, count in self.reasons.items() if reason not in LEFT_OUT})

    def check_so_far(self, what: str, max_ratio: float, strict: bool, line_of: LineNumbers | None = None) -> None:
        """As `check`, while more rows are still to come."""
        if not self.reasons or not self.unusable:
            return
        # If nothing has been kept yet, `check` would stop even with a max_ratio of 1.
        ratio_applies = self.kept + self.unusable.total() >= _ROWS_TO_JUDGE and max_ratio < 1
        if ratio_applies or (strict and self._first_unusable):
            self.check(what, max_ratio, strict, line_of)

    def check(self, what: str, max_ratio: float, strict: bool, line_of: LineNumbers | None = None) -> None:
        """Raises `InputError` if all rows were rejected, or over `max_ratio` are unusable, or with `strict` any."""
        if not self.rejected:
            return
        line_of = line_of or LineNumbers()
        if strict and self._first_unusable:
            raise InputError(f"{line_of.describe(self._first_unusable)}\nStopped, as --strict asks.")
        unusable = self.unusable
        if self.kept and unusable.total() <= max_ratio * self.rows:
            return
        reason, _ = (unusable or self.reasons).most_common(1)[0]
        lines = [f"{self.rejected:,} of {self.rows:,} rows read from {what} cannot be used: {self.by_reason()}."]
        if reason in self.first:
            lines.append(f"For example, {line_of.describe(self.first[reason])}")
        if reason in _FIXES:
            lines.append(_FIXES[reason])
        if self.kept:
            lines.append(f"To continue without them, raise --max_rejected_ratio (now {max_ratio:g}).")
        raise InputError("\n".join(lines))

    @property
    def _first_unusable(self) -> Reject | None:
        return next((reject for reason, reject in self.first.items() if reason not in LEFT_OUT), None)
