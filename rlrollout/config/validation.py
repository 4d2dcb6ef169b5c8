"""Checks composed values against the schema, and words what is wrong."""

from collections.abc import Iterator
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rlrollout.config.schema import Config, Section
from rlrollout.errors import InputError, nearest, suggest

_TRUNCATED_SAMPLING = {"top_p", "top_k", "min_p"}


def validate(values: dict[str, Any]) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        # A misspelt key explains a missing one, so it comes first.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise InputError("\n".join(map(_explain, problems))) from None


def default_values() -> dict[str, Any]:
    """The defaults as plain data, so that an interpolation can name a key that no file sets."""
    defaults: dict[str, dict[str, Any]] = {name: {} for name in Config.model_fields}
    for name, values in defaults.items():
        section = _section_in(Config.model_fields[name].annotation)
        assert section is not None
        for key, field in section.model_fields.items():
            if isinstance(field.default, int | float | str):
                values[key] = field.default
    return defaults


def _section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _keys(section: type[Section], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, field in section.model_fields.items():
        yield prefix + name, field.annotation
        if inner := _section_in(field.annotation):
            yield from _keys(inner, f"{prefix}{name}.")


def _explain(problem: ErrorDetails) -> str:
    key = ".".join(map(str, problem["loc"]))
    schema_key = ".".join(part for part in problem["loc"] if isinstance(part, str))
    value = problem["input"]
    match problem["type"]:
        case "extra_forbidden":
            return f"Unknown key '{key}'. {_advise_on_unknown(schema_key)}"
        case "missing":
            return f"'{key}' is required."
        case "literal_error":
            choices = _literals(dict(_keys(Config))[schema_key])
            return f"{key}: {value!r} is not a valid choice. {suggest(str(value), choices)}"
        case "model_type":
            return f"{key}: expected keys and values, such as {key}.{_children(schema_key)[0]}=..., not {value!r}."
        case "value_error":
            return f"{key}: {problem['ctx']['error']}."
    return f"{key}: {problem['msg']}, not {value!r}."


def _literals(annotation: Any) -> list[str]:
    if isinstance(annotation, str):
        return [annotation]
    return [choice for inner in get_args(annotation) for choice in _literals(inner)]


def _children(parent: str) -> list[str]:
    return [key.rpartition(".")[2] for key, _ in _keys(Config) if key.rpartition(".")[0] == parent]


def _advise_on_unknown(key: str) -> str:
    parent, _, name = key.rpartition(".")
    if name in _TRUNCATED_SAMPLING:
        return "Replies are sampled from the whole distribution, because cutting it off biases the gradient."
    full_keys = {full.rpartition(".")[2]: full for full, _ in reversed(list(_keys(Config)))}
    name = {"learning_rate": "lr"}.get(name, name)
    siblings = _children(parent)
    sibling = nearest(name, siblings)
    if sibling and (name in siblings or name not in full_keys):
        return f"Did you mean '{f'{parent}.{sibling}'.lstrip('.')}'?"
    if elsewhere := nearest(name, full_keys):
        return f"Did you mean '{full_keys[elsewhere]}'?"
    return suggest(name, siblings)
