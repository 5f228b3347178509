"""Decides when bad rows stop a run, and says why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from rayft.data.examples import Reject, Tally
from rayft.data.lines import LineNumbers
from rayft.errors import InputError

_CURES = {"too long": "Raise --max_length, or cut long rows with --truncation_strategy."}


class Account:
    """Counts rows by their fate, in constant memory."""

    def __init__(self, tallies: Iterable[Tally] = ()) -> None:
        self.kept = self.truncated = 0
        self.reasons: Counter[str] = Counter()
        self.first: dict[str, Reject] = {}
        for tally in tallies:
            self.add(tally)

    def add(self, tally: Tally) -> None:
        self.kept += tally.kept
        self.truncated += tally.truncated
        for reject in tally.rejects:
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

    def check(self, what: str, max_ratio: float, strict: bool) -> None:
        if not self.rejected:
            return
        if strict:
            raise InputError(f"{LineNumbers().describe(next(iter(self.first.values())))}\nStopped, as --strict asks.")
        if self.kept and self.rejected <= max_ratio * self.rows:
            return
        reason = self.reasons.most_common(1)[0][0]
        lines = [
            f"{self.rejected:,} of {self.rows:,} rows read from {what} cannot be used: {self.by_reason()}.",
            f"For example, {LineNumbers().describe(self.first[reason])}",
            _CURES.get(reason, ""),
            f"To go on without them, raise --max_rejected_ratio (now {max_ratio:g})." if self.kept else "",
        ]
        raise InputError("\n".join(filter(None, lines)))
