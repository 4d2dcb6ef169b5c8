"""A template and a seed make one scenario. Held-out seeds get other values and other wordings."""

from dataclasses import dataclass
from random import Random
from string import Template as Placeholders

from rlrollout.envs.aws.containment import ACCOUNT, ENDPOINT, REGION
from rlrollout.envs.aws.records import Check
from rlrollout.envs.aws.templates import Numbers, Template
from rlrollout.types import HELD_OUT_SEEDS

_WORDS = """amber apple arrow atlas autumn basin beacon berry birch bloom brook canyon cedar cherry cliff cloud coast
comet coral crane creek crystal dawn delta desert eagle ember falcon fern field flame forest frost garden glacier
granite grove harbor hawk hill honey island ivory jade lake lemon lily lotus maple marble meadow mint moon moss north
oak ocean olive onyx orbit otter palm pearl pepper pine plum pond prairie quartz rain raven reef ridge river robin
rose ruby sage sand shadow shore silver sky slate snow solar spark spring star stone storm summer sun swift thunder
tiger valley violet wave willow winter wolf"""
_PURPOSES = """api app archive audit backup billing build cache chat data deploy dev export feed import inbox jobs
live mail main media metrics mobile orders ops prod report sales search shop stage store sync test upload web"""
_GIVEN = {"account": ACCOUNT, "region": REGION, "queues": f"http://{ENDPOINT}/{ACCOUNT}"}
_JOINTS = (" ", " ", " Then ", " Next, ", " Also ")
_HELD_OUT_EVERY = 4


@dataclass(frozen=True)
class Scenario:
    description: str
    setup: list[str]
    solution: list[str]
    checks: list[Check]
    shows: list[str]


def make_scenario(template: Template, templates: dict[str, Template], seed: int) -> Scenario:
    random, held_out = Random(f"{template.id}/{seed}"), seed >= HELD_OUT_SEEDS
    parts = [*(templates[name] for name in template.parts), template]
    values = _draw_values({name: kind for part in parts for name, kind in part.values.items()}, random, held_out)

    def fill(text: str) -> str:
        return Placeholders(text).substitute(values)

    description = ""
    for part in [template] if template.wordings else parts[:-1]:
        sentence = fill(random.choice(part.held_out_wordings if held_out else part.wordings))
        joint = random.choice(_JOINTS) if description else ""
        description += joint + (sentence[0].lower() + sentence[1:] if joint.strip() else sentence)

    setup: list[str] = []
    solution: list[str] = []
    for part in parts:
        # What an earlier part has the agent make is not made for it.
        setup += [command for command in map(fill, part.setup) if command not in (*setup, *solution)]
        solution += map(fill, part.solution)
    checks = [
        Check(fill(c.command), c.query and fill(c.query), c.equals and fill(c.equals), c.missing)
        for p in parts
        for c in p.checks
    ]
    if template.drifts:  # the parts describe how things should be, and the drifts spoil it
        drifts = random.sample(template.drifts, min(len(template.drifts), random.choice((2, 3))))
        setup += [*solution, *(fill(drift.change) for drift in drifts)]
        solution = [fill(drift.repair) for drift in drifts]
    return Scenario(description, setup, solution, checks, list(map(fill, template.shows)))


def _draw_values(kinds: dict[str, str | list[str] | Numbers], random: Random, held_out: bool) -> dict[str, str]:
    def own(choices: list[str]) -> list[str]:
        """Every fourth choice is held out, where there are that many."""
        kept = [each for index, each in enumerate(choices, 1) if (index % _HELD_OUT_EVERY == 0) == held_out]
        return kept or choices

    values, words = dict(_GIVEN), own(_WORDS.split())
    random.shuffle(words)  # so that no two values of a task share a word
    for number, (name, kind) in enumerate(kinds.items()):
        if isinstance(kind, Numbers):
            numbers = range(kind.min, kind.max + 1)
            every = _HELD_OUT_EVERY
            start = every - 1 if held_out else random.randrange(every - 1)
            values[name] = str(random.choice(numbers[start::every] or numbers))
        elif isinstance(kind, list):
            values[name] = random.choice(own(kind))
        else:
            word = words[number % len(words)] + str(number // len(words) or "")
            values[name] = word if kind == "word" else f"{word}-{random.choice(_PURPOSES.split())}"
    return values
