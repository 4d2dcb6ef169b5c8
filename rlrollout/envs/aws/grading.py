"""An episode's score, from the state of the account and never from the commands that were typed."""

import re
from dataclasses import dataclass, field

from rlrollout.envs.aws.scenarios import Scenario

_UNFINISHED_SHARE = 0.8
_HINT_FACTOR = 0.85
_ROLLBACK_COST = 0.1
_ERROR_COST = 0.02


@dataclass
class Grade:
    """Goals are the scenario's checks, and then its names that must be shown."""

    scenario: Scenario
    passing: list[bool]
    shown: set[str] = field(default_factory=set)
    hints: int = 0
    rollbacks: int = 0
    errors: int = 0

    def __post_init__(self) -> None:
        self._given = sum(self.passing)

    @property
    def achieved(self) -> bool:
        return all(self.passing) and self.shown == set(self.scenario.shows)

    @property
    def progress(self) -> float:
        """What held from the start earns nothing, and breaking it counts against."""
        wanted = len(self.passing) - self._given + len(set(self.scenario.shows))
        return max(0, sum(self.passing) - self._given + len(self.shown)) / wanted

    @property
    def score(self) -> float:
        """A level: the episode's reward if it ended now."""
        earned = 1.0 if self.achieved else _UNFINISHED_SHARE * self.progress
        return max(0.0, earned - _ROLLBACK_COST * self.rollbacks - _ERROR_COST * self.errors) * _HINT_FACTOR**self.hints

    def observe(self, command: str, ok: bool, output: str, passing: list[bool] | None) -> None:
        if passing is not None:
            self.rollbacks += any(before and not now for before, now in zip(self.passing, passing, strict=True))
            self.passing = passing
        if ok:
            printed = set(re.findall(r"[\w.-]+", output))
            self.shown |= {name for name in self.scenario.shows if name in printed and name not in command}
        self.errors += not ok

    def hint(self) -> str:
        self.hints += 1
        commands = [command.split() for command in self.scenario.solution]
        if self.hints == 1:
            return f"Hint: use {', '.join(dict.fromkeys(words[1] for words in commands))}."
        if self.hints == 2:
            return f"Hint: {', then '.join(words[2] for words in commands)}."
        outlines = (
            " ".join([*words[:3], *(f"{word} ..." for word in words if word.startswith("--"))]) for words in commands
        )
        return "Hint:\n" + "\n".join(outlines)
