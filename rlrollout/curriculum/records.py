"""What is remembered of one skill, and how much it is worth playing."""

from dataclasses import dataclass, field

NOVEL = 100.0  # the highest priority

_DECAY = 0.85
_WINDOW = 10
_ATTEMPTS_FOR_MASTERY = 3
_FIRST_INTERVAL, _LONGEST_INTERVAL = 3, 768
_JUST_PLAYED = 2


def recent_rate(outcomes: list[float]) -> float:
    """Newer outcomes count for more. The oldest comes first."""
    weights = [_DECAY**age for age in reversed(range(len(outcomes)))]
    return sum(w * outcome for w, outcome in zip(weights, outcomes, strict=True)) / sum(weights) if outcomes else 0.0


@dataclass(slots=True)
class Record:
    """Times are counted in recorded groups."""

    outcomes: list[float] = field(default_factory=list)
    rate: float = 0.0
    last_played: int = 0
    barren: int = 0  # groups in a row with no success and nothing to learn from
    interval: int = 0  # between re-tests, while it is mastered
    due_at: int = 0

    @property
    def mastered(self) -> bool:
        return self.interval > 0

    def update(self, outcome: float, taught: bool, now: int, mastery_rate: float) -> None:
        self.outcomes = [*self.outcomes[1 - _WINDOW :], outcome]
        self.rate, self.last_played = recent_rate(self.outcomes), now
        self.barren = 0 if outcome or taught else self.barren + 1
        if len(self.outcomes) < _ATTEMPTS_FOR_MASTERY or self.rate < mastery_rate:
            self.interval = 0
        elif not self.mastered or outcome < mastery_rate:
            self.interval, self.due_at = _FIRST_INTERVAL, now + _FIRST_INTERVAL
        elif now >= self.due_at:
            self.interval = min(2 * self.interval, _LONGEST_INTERVAL)
            self.due_at = now + self.interval

    def priority(self, now: int) -> float:
        weakness = 50 * (1 - self.rate)
        if self.mastered:
            return weakness + 30 if now >= self.due_at else 0.0
        # A task that is out of reach for now must not crowd out those that teach.
        return max(5.0, weakness / 2 ** min(self.barren, 4) - 20 * (now - self.last_played <= _JUST_PLAYED))
