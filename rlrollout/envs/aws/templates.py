"""Task templates as they are written in YAML, read and checked."""

from pathlib import Path
from string import Template as Placeholders
from typing import Annotated, Any, Literal, Self

import jmespath
import yaml
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError, model_validator

from rlrollout.envs.aws.policy import Refusal, check_operation, split_command
from rlrollout.errors import InputError, not_found, suggest

TIERS = ("warmup", "beginner", "intermediate", "advanced", "expert", "drift")
GIVEN_VALUES = ("account", "region", "queues")

_MAX_FILE_BYTES = 4 << 20
_Text = Annotated[str, Field(min_length=1)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Numbers(_Strict):
    min: int
    max: int

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.max < self.min:
            raise ValueError("max is below min")
        return self


class StateCheck(_Strict):
    command: _Text
    query: _Text | None = None
    equals: _Text | None = None
    missing: bool = False


class Drift(_Strict):
    change: _Text
    repair: _Text


class Template(_Strict):
    id: _Text
    tier: Literal["warmup", "beginner", "intermediate", "advanced", "expert", "drift"]
    unseen: bool = False
    parts: list[_Text] = []
    values: dict[str, Literal["name", "word"] | Annotated[list[_Text], Field(min_length=1)] | Numbers] = {}
    wordings: list[_Text] = []
    held_out_wordings: list[_Text] = []
    setup: list[_Text] = []
    drifts: list[Drift] = []
    solution: list[_Text] = []
    checks: list[StateCheck] = []
    shows: list[_Text] = []
    _file: Path = PrivateAttr()

    @property
    def file(self) -> Path:
        return self._file

    def commands(self) -> dict[str, list[str]]:
        return {
            "setup": self.setup,
            "drifts": [command for drift in self.drifts for command in (drift.change, drift.repair)],
            "solution": self.solution,
            "checks": [check.command for check in self.checks],
        }


_KEYS = [*Template.model_fields, *StateCheck.model_fields, *Drift.model_fields, *Numbers.model_fields]


def load_templates(paths: list[str]) -> dict[str, Template]:
    """Each path is a YAML file, or a folder of them."""
    templates: dict[str, Template] = {}
    for path in map(Path, paths):
        if not path.exists():
            raise not_found("env.files", path)
        for file in sorted([*path.glob("*.yaml"), *path.glob("*.yml")]) if path.is_dir() else [path]:
            for number, entry in enumerate(_read(file), 1):
                place = f"{file.name}, task {entry.get('id', number) if isinstance(entry, dict) else number}"
                template = _validated(place, entry)
                template._file = file
                _check(place, template, templates)
                templates[template.id] = template
    return templates


def _read(file: Path) -> list[Any]:
    if file.stat().st_size > _MAX_FILE_BYTES:
        raise InputError(f"{file.name} is too large: the limit is 4 MiB.")
    try:
        # Every value is read as text, so that 007 and `no` stay as they were typed.
        entries = yaml.load(file.read_bytes(), getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    except yaml.YAMLError as error:
        raise InputError(f"{file.name} is not valid YAML: {error}") from None
    if not isinstance(entries, list):
        raise InputError(f"{file.name}: expected a list of tasks, each starting with '- id: ...'.")
    return entries


def _validated(place: str, entry: Any) -> Template:
    try:
        return Template.model_validate(entry)
    except ValidationError as error:
        problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        where = problem["loc"][:2] if problem["loc"][:1] == ("values",) else problem["loc"]
        if where[:1] == ("values",):
            words = "write name, word, a list of choices, or {min: 1, max: 9}."
        elif problem["type"] == "extra_forbidden":
            words = f"there is no such field. {suggest(str(where[-1]), _KEYS)}"
        else:
            words = f"{problem['msg']}."
        raise InputError(f"{place}: {'.'.join(map(str, where)) or 'the task'}: {words}") from None


def _check(place: str, template: Template, earlier: dict[str, Template]) -> None:
    def refuse(field: str, words: str) -> InputError:
        return InputError(f"{place}: {field}: {words}")

    if template.id in earlier:
        raise refuse("id", "another task has it.")
    for part in template.parts:
        if part not in earlier:
            raise refuse("parts", f"no earlier task is called '{part}'. {suggest(part, earlier)}")
        if earlier[part].parts or earlier[part].drifts or earlier[part].shows:
            raise refuse("parts", f"'{part}' cannot be a part, since it has parts, drifts or shows.")
    if not template.parts or template.wordings:
        for field in ("wordings", "held_out_wordings"):
            if not getattr(template, field):
                raise refuse(field, "give at least one.")
    if set(template.wordings) & set(template.held_out_wordings):
        raise refuse("held_out_wordings", "one of them is among the training wordings.")
    if not (template.parts or template.checks or template.shows):
        raise refuse("checks", "give checks or shows, or nothing can be graded.")
    if not (template.parts or template.solution or template.drifts):
        raise refuse("solution", "give the commands that solve the task.")
    known = {*GIVEN_VALUES, *template.values, *(name for part in template.parts for name in earlier[part].values)}
    texts = template.commands() | {
        field: getattr(template, field) for field in ("wordings", "held_out_wordings", "shows")
    }
    texts["checks"] = [text for check in template.checks for text in (check.command, check.query, check.equals) if text]
    for field, text in ((field, text) for field, listed in texts.items() for text in listed):
        if not Placeholders(text).is_valid():
            raise refuse(field, f"write $$ for a dollar sign in: {text}")
        for name in set(Placeholders(text).get_identifiers()) - known:
            raise refuse(field, f"${name} is not among its values. {suggest(name, known)}")
    for field, command in ((field, command) for field, listed in template.commands().items() for command in listed):
        try:
            check_operation(split_command(command))
        except Refusal as refusal:
            raise refuse(field, f"{str(refusal).rstrip('.')}, in: {command}") from None
    for query in (check.query for check in template.checks if check.query):
        try:
            jmespath.compile(Placeholders(query).substitute(dict.fromkeys(known, "x")))
        except ValueError:
            raise refuse("checks", f"the query is not valid JMESPath: {query}") from None
