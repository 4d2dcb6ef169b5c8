"""An object's public methods as tools, as with TRL's `environment_factory`."""

import inspect
import re
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError, validate_call

from rlrollout.envs.python.results import as_text
from rlrollout.envs.user_code import settled
from rlrollout.errors import InputError, describe, suggest
from rlrollout.types import Json, ToolCall

_NOT_TOOLS = {"reset", "get_reward", "close", "solution"}
_SECTION = re.compile(r"^(?:Args|Arguments|Returns|Raises):\s*$", re.MULTILINE)


class Tools:
    def __init__(self, owner: object) -> None:
        names = [name for name, _ in inspect.getmembers(type(owner), inspect.isroutine) if not name.startswith("_")]
        methods = {name: getattr(owner, name) for name in names if name not in _NOT_TOOLS}
        self.schemas = [_schema(name, method) for name, method in methods.items()]
        lenient = ConfigDict(coerce_numbers_to_str=True)
        self._checked = {name: validate_call(config=lenient)(method) for name, method in methods.items()}

    def call(self, call: ToolCall) -> str:
        """A tool's error is its answer, since the policy's arguments are the usual cause."""
        if call.name not in self._checked:
            return f"Error: there is no tool '{call.name}'. {suggest(call.name, self._checked)}"
        try:
            return as_text(settled(self._checked[call.name](**call.arguments)))
        except ValidationError as error:
            return "Error: " + "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        except Exception as error:
            return f"Error: {describe(error)}"


def _schema(name: str, method: Any) -> Json:
    try:
        parameters = TypeAdapter(method).json_schema()
    except NameError as error:
        raise InputError(f"env.target: the tool {name} needs its arguments' types at run time, but {error}.") from None
    except PydanticUserError:
        raise InputError(f"env.target: the tool {name} has an argument whose type JSON cannot carry.") from None
    summary, *sections = _SECTION.split(inspect.getdoc(method) or "")
    parameters.pop("additionalProperties", None)
    for argument, schema in parameters.get("properties", {}).items():
        schema.pop("title", None)
        if not schema.keys() & {"type", "anyOf", "$ref"}:
            schema["type"] = "string"
        found = re.search(rf"^\s*{argument}(?: \(.*?\))?:\s*(.+)", "".join(sections), re.MULTILINE)
        schema["description"] = found[1] if found else argument
    return {"type": "function", "function": {"name": name, "description": summary.strip(), "parameters": parameters}}
