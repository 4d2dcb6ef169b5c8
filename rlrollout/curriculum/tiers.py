"""Puts tiers in order, easiest first."""

from rlrollout.errors import InputError, suggest
from rlrollout.types import Task

_USUAL_NAMES = ("warmup", "beginner", "easy", "medium", "intermediate", "hard", "advanced", "expert", "drift")


def order_tiers(tasks: list[Task], given: list[str] | None) -> list[str]:
    """By the given order, by number, by the usual names, or else as they first appear."""
    first = {task.tier: task for task in reversed(tasks)}
    names = [tier for tier in dict.fromkeys(task.tier for task in tasks) if tier is not None]
    if names and None in first:
        raise InputError(f"{first[None].id}: it has no 'tier', but other tasks have one.")
    if given:
        for name in names:
            if name not in given:
                raise InputError(
                    f"{first[name].id}: the tier '{name}' is not in curriculum.order. {suggest(name, given)}"
                )
        return sorted(names, key=given.index)
    return sort_tiers(names)


def sort_tiers(names: list[str]) -> list[str]:
    try:
        return sorted(names, key=float)
    except ValueError:
        usual = all(name.lower() in _USUAL_NAMES for name in names)
        return sorted(names, key=lambda name: _USUAL_NAMES.index(name.lower())) if usual else names
