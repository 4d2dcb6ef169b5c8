"""What clients send, checked and put into one form."""

import logging
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from rlrollout.types import MOST_ALTERNATIVES, Json, Message

logger = logging.getLogger(__name__)

_YES = ("1", "true", "yes", "on")
_ROLES = {"developer": "system", "function": "tool"}
_NOT_APPLIED = ("frequency_penalty", "presence_penalty", "logit_bias", "top_k", "min_p", "functions")
_COLDEST = 1e-4  # below this, dividing by a temperature could overflow
_DEEPEST = 64


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        self.status = status
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Body(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, values: Any) -> Any:
        if isinstance(values, dict):
            return {key: value for key, value in values.items() if value is not None}
        return values


class _Part(_Body):
    text: str | None = None


class _Function(_Body):
    name: str
    arguments: str | Json = "{}"


class _Call(_Body):
    id: str = "call00000"
    function: _Function

    def plain(self) -> Json:
        """Chat templates expect the arguments as an object."""
        arguments = self.function.arguments
        try:
            parsed = _read_json(arguments) if isinstance(arguments, str) else arguments
        except ApiError:
            parsed = None
        arguments = parsed if isinstance(parsed, dict) else {"arguments": arguments} if arguments else {}
        return {"id": self.id, "type": "function", "function": {"name": self.function.name, "arguments": arguments}}


class _Message(_Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part] = ""
    tool_calls: list[_Call] = Field(default_factory=list)
    tool_call_id: str | None = None
    name: str | None = None

    def plain(self) -> Message:
        text = self.content
        if not isinstance(text, str):
            text = " ".join(part.text for part in text if part.text is not None)
        rest = {"tool_calls": [call.plain() for call in self.tool_calls], "tool_call_id": self.tool_call_id}
        rest["name"] = self.name
        return {"role": _ROLES.get(self.role, self.role), "content": text} | {k: v for k, v in rest.items() if v}


class _Offered(_Body):
    name: str


class _Tool(_Body):
    type: Literal["function"] = "function"
    function: _Offered


class _StreamOptions(_Body):
    include_usage: bool = False


Stops = Annotated[
    list[Annotated[str, Field(max_length=256)]],
    Field(max_length=32),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class ChatRequest(_Body):
    messages: Annotated[list[_Message], Field(min_length=1, max_length=10_000)]
    model: str | None = None
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: Stops = Field(default_factory=list)
    n: Annotated[int, Field(ge=1, le=128)] = 1
    seed: int | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)] = 0
    response_format: Json = Field(default_factory=dict)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    user: str | None = None
    session_id: Annotated[str, Field(max_length=8192)] | None = None
    turn_type: str = "main"
    session_done: Any = False

    @classmethod
    def read(cls, body: bytes, headers: Mapping[str, str]) -> Self:
        request = _checked(cls, body)
        request.session_id = headers.get("X-Session-Id") or request.session_id or None
        request.turn_type = (headers.get("X-Turn-Type") or request.turn_type).strip().lower()
        request.session_done = any(
            str(value).strip().lower() in _YES for value in (headers.get("X-Session-Done"), request.session_done)
        )
        if request.temperature is not None and request.temperature < _COLDEST:
            request.temperature = 0.0
        ignored = {name: getattr(request, name, None) for name in _NOT_APPLIED} | {
            "tool_choice": request.tool_choice not in ("auto", "none"),
            "response_format": request.response_format.get("type", "text") != "text",
        }
        for name in filter(ignored.get, ignored):
            warn_of(name)
        return request

    def plain_messages(self) -> list[Message]:
        return [message.plain() for message in self.messages]

    def plain_tools(self) -> list[Json] | None:
        return [tool.model_dump() for tool in self.tools] if self.tools and self.tool_choice != "none" else None


class FeedbackRequest(_Body):
    model_config = ConfigDict(extra="forbid")

    id: str
    index: Annotated[int, Field(ge=0)] = 0
    score: Annotated[float, Field(ge=-1, le=1)] | None = None
    hint: str | None = None

    @classmethod
    def read(cls, body: bytes) -> Self:
        request = _checked(cls, body)
        request.hint = (request.hint or "").strip() or None
        if request.score is None and request.hint is None:
            raise ApiError(400, "Give a score, a hint or both.", param="score")
        return request


def _read_json(text: bytes | str) -> Any:
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None
    level = [value]
    for _ in range(_DEEPEST):
        nested = (each for each in level if isinstance(each, dict | list))
        if not (level := [inner for each in nested for inner in (each.values() if isinstance(each, dict) else each)]):
            return value
    raise ApiError(400, f"The body is nested more than {_DEEPEST} deep.")


def _checked[Body: _Body](shape: type[Body], body: bytes) -> Body:
    values = _read_json(body)
    if not isinstance(values, dict):
        raise ApiError(400, "The body must be a JSON object.")
    try:
        return shape.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise ApiError(400, f"{place}: {problem['msg']}.", param=place) from None


@cache
def warn_of(name: str) -> None:
    logger.warning(f"A client sets '{name}', which this endpoint does not apply.")
