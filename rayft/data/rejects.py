"""Decides when bad rows stop a run, and says why."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from rayft.data.examples import Reject, RowOutcomes
from rayft.data.lines import LineNumbers
from rayft.errors import InputError

_ROWS_TO_JUDGE = 1000
_CURES = {"too long": "Raise --max_length, or cut long rows with --truncation_strategy."}


@dataclass
class RowStats:
    """Counts rows by their fate, in constant memory."""

    kept: int = 0
    truncated: int = 0
    reasons: Counter[str] = field(default_factory=Counter)
    # For each reason, the first row that this process saw.
    first: dict[str, Reject] = field(default_factory=dict)

    def __add__(self, other: RowStats) -> RowStats:
        kept, truncated = self.kept + other.kept, self.truncated + other.truncated
        return RowStats(kept, truncated, self.reasons + other.reasons, other.first | self.first)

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

    def judge(self, what: str, max_ratio: float, strict: bool) -> None:
        """As `check`, for rows that are still coming in. A share of few rows says little."""
        # With nothing kept yet, `check` would stop whatever the limit.
        if (strict and self.first) or (self.rows >= _ROWS_TO_JUDGE and max_ratio < 1):
            self.check(what, max_ratio, strict)

    def check(self, what: str, max_ratio: float, strict: bool) -> None:
        if not self.rejected:
            return
        if strict and self.first:
            raise InputError(f"{LineNumbers().describe(next(iter(self.first.values())))}\nStopped, as --strict asks.")
        if self.kept and self.rejected <= max_ratio * self.rows:
            return
        reason = self.reasons.most_common(1)[0][0]
        lines = [
            f"{self.rejected:,} of {self.rows:,} rows read from {what} cannot be used: {self.by_reason()}.",
            f"For example, {LineNumbers().describe(self.first[reason])}" if reason in self.first else "",
            _CURES.get(reason, ""),
            f"To go on without them, raise --max_rejected_ratio (now {max_ratio:g})." if self.kept else "",
        ]
        raise InputError("\n".join(filter(None, lines)))
