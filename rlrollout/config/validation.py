"""Checks composed values against the schema, and words what is wrong."""

from collections.abc import Iterator
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rlrollout.addresses import API_KEY_VARIABLE
from rlrollout.config.environments import ENV_KINDS, EnvConfig, kind_of
from rlrollout.config.schema import Config
from rlrollout.config.section import Section
from rlrollout.errors import InputError, nearest, suggest

Keys = dict[str, Any]  # each dotted key's type

_TRUNCATED_SAMPLING = {"top_p", "top_k", "min_p"}


def validate(values: dict[str, Any]) -> Config:
    return _validate(Config, values, dict(_keys(Config, _env_section(values))))


def validate_section[Checked: Section](name: str, section: type[Checked], values: dict[str, Any]) -> Checked:
    """For settings that come from Python, outside a config."""
    return _validate(section, values, dict(_keys(section, EnvConfig, f"{name}.")), name)


def default_values(values: dict[str, Any]) -> dict[str, Any]:
    """The defaults as plain data, so that an interpolation can name a key that no file sets."""
    defaults, env = {}, _env_section(values)
    for name, field in Config.model_fields.items():
        section = env if name == "env" else field.annotation
        if isinstance(section, type) and issubclass(section, Section):
            fields = section.model_fields.items()
            defaults[name] = {key: each.default for key, each in fields if isinstance(each.default, int | float | str)}
            defaults[name] |= env.other_defaults.get(name, {})
    return defaults


def _validate[Checked: Section](section: type[Checked], values: dict[str, Any], keys: Keys, *parents: str) -> Checked:
    try:
        return section.model_validate(values)
    except ValidationError as error:
        # A misspelt key explains a missing one, so it comes first.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise InputError("\n".join(_explain(problem, keys, parents) for problem in problems)) from None


def _env_section(values: dict[str, Any]) -> type[EnvConfig]:
    kind = kind_of(values.get("env"))
    if kind not in ENV_KINDS:
        raise InputError(f"env.kind: {kind!r} is not a valid choice. {suggest(kind, ENV_KINDS)}")
    return ENV_KINDS[kind]


def _section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _keys(section: type[Section], env: type[EnvConfig], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, field in section.model_fields.items():
        yield prefix + name, field.annotation
        if inner := (env if prefix + name == "env" else _section_in(field.annotation)):
            yield from _keys(inner, env, f"{prefix}{name}.")


def _explain(problem: ErrorDetails, keys: Keys, parents: tuple[str, ...]) -> str:
    place = [*parents, *problem["loc"]]
    if place[:1] == ["env"] and place[1:2] and place[1] in ENV_KINDS:
        del place[1]
    key = ".".join(map(str, place)) or "Config"
    schema_key = ".".join(part for part in place if isinstance(part, str))
    value = problem["input"]
    match problem["type"]:
        case "extra_forbidden":
            return f"Unknown key '{key}'. {_advise_on_unknown(schema_key, keys)}"
        case "missing":
            return f"'{key}' is required."
        case "literal_error" if schema_key in keys:
            return f"{key}: {value!r} is not a valid choice. {suggest(str(value), _literals(keys[schema_key]))}"
        case "model_type":
            return (
                f"{key}: expected keys and values, such as {key}.{_children(schema_key, keys)[0]}=..., not {value!r}."
            )
        case "none_required":
            return f"{key}: this kind of environment makes its own tasks."
        case "value_error":
            return f"{key}: {problem['ctx']['error']}."
    return f"{key}: {problem['msg']}, not {value!r}."


def _literals(annotation: Any) -> list[str]:
    if isinstance(annotation, str):
        return [annotation]
    return [choice for inner in get_args(annotation) for choice in _literals(inner)]


def _children(parent: str, keys: Keys) -> list[str]:
    return [key.rpartition(".")[2] for key in keys if key.rpartition(".")[0] == parent]


def _advise_on_unknown(key: str, keys: Keys) -> str:
    parent, _, name = key.rpartition(".")
    if name in _TRUNCATED_SAMPLING:
        return "Replies are sampled from the whole distribution, because cutting it off biases the gradient."
    if key == "env.id":
        return "Did you mean 'env.name'?"
    if name == "api_key":
        return f"A config is written to the run folder, so set the proxy's key in the variable {API_KEY_VARIABLE}."
    if parent == "env" and (kinds := [kind for kind, section in ENV_KINDS.items() if name in section.model_fields]):
        return f"It belongs to env.kind {' or '.join(kinds)}."
    full_keys = {full.rpartition(".")[2]: full for full in reversed(keys)}
    name = {"learning_rate": "lr"}.get(name, name)
    siblings = _children(parent, keys)
    sibling = nearest(name, siblings)
    if sibling and (name in siblings or name not in full_keys):
        return f"Did you mean '{f'{parent}.{sibling}'.lstrip('.')}'?"
    if elsewhere := nearest(name, full_keys):
        return f"Did you mean '{full_keys[elsewhere]}'?"
    return suggest(name, siblings)
