"""Turns messages into a model's tokens, and its tokens into text."""

import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from rlrollout.config.schema import ModelConfig
from rlrollout.errors import InputError
from rlrollout.model.loading import reading_model
from rlrollout.model.source import check_model, naming, root_model
from rlrollout.model.tool_calls import ToolFormat, describe_tools
from rlrollout.types import Action, Json, Message

MOST_CHARACTERS_A_TOKEN = 32  # on average over a text, so that a huge one can be refused unread

_MARKER = "rlrollout-reply-marker"
_EXCHANGE = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARKER}]
_BREAK = "\ufdd0"  # a noncharacter: no token may span it


class Chat:
    def __init__(self, config: ModelConfig) -> None:
        name = root_model(config.name)
        with reading_model(name):
            self.tokenizer: Any = AutoTokenizer.from_pretrained(name)
            model_config = AutoConfig.from_pretrained(name)
        if not self.tokenizer.encode("a", add_special_tokens=False):
            raise InputError(f"model.name: '{name}' has no tokenizer files.")
        self._templated = config.chat_template and bool(self.tokenizer.chat_template)
        self._template_args = config.template_args
        self.context_limit = _context_limit(model_config)
        declared = [self._end_of_turn(), self.tokenizer.eos_token_id, model_config.eos_token_id]
        with suppress(OSError):  # a model need not have generation settings
            declared.append(GenerationConfig.from_pretrained(name).eos_token_id)
        stops = [token for entry in declared for token in (entry if isinstance(entry, list) else [entry])]
        self.stop_ids = frozenset(token for token in stops if token is not None)
        self._closing_id = next((token for token in stops if token is not None), 0)
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(re.escape(name) for name in special if len(name) > 1) or "(?!)")

    def encode_prompt(
        self, messages: list[Message], tools: list[Json] | None = None, *, trusted: bool = True
    ) -> list[int]:
        """The tokens after which the model's reply begins. Unless `trusted`, special tokens' names stay text."""
        messages = messages if trusted else self._defused(messages)
        if tools and not self.tool_format.native:
            messages, tools = describe_tools(messages, tools), None
        return self._encode(self._render(messages, tools), add_special_tokens=not self._templated)

    def encode_conversation(self, messages: list[Message], tools: list[Json] | None) -> list[int]:
        """A client's whole history, with its calls and their results."""
        if tools or any(message["role"] == "tool" or message.get("tool_calls") for message in messages):
            messages = self.tool_format.history(messages)
        return self.encode_prompt(messages, tools and self._as_text(tools), trusted=False)

    def encode_observation(self, reply: list[int], messages: list[Message]) -> list[int]:
        """What follows a reply's own tokens: the end of its turn, the messages, and the start of the next reply.

        Only this is rendered, never the history, so a template that would rewrite earlier turns cannot.
        """
        messages = self._defused(messages or [{"role": "user", "content": ""}])
        if any(message["role"] == "tool" for message in messages):
            messages = self.tool_format.results(messages)
        text = self._after_reply(messages) + ("" if self._templated else "\n\n")
        ids = self._encode(text)
        return ids[1:] if ids[:1] == reply[-1:] and ids[0] in self.stop_ids else ids

    def encode_reply(self, action: Action) -> list[int]:
        """As the model would write it, for a demonstration."""
        text = action.text + "".join(map(self.tool_format.write, action.tool_calls))
        return [*self._encode(text), self._closing_id]

    @cached_property
    def tool_format(self) -> ToolFormat:
        return ToolFormat(self._render if self._templated else None)

    def decode_reply(self, ids: list[int]) -> str:
        return self.decode(ids[:-1] if ids and ids[-1] in self.stop_ids else ids)

    def decode(self, ids: list[int], *, special: bool = False) -> str:
        text: str = self.tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)
        return text

    def token_text(self, token: int) -> str:
        """As it reads inside a text: alone, it may lose its leading space."""
        return self.decode([self._closing_id, token], special=True)[
            len(self.decode([self._closing_id], special=True)) :
        ]

    def save(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        first, *rest = text.split(_BREAK)
        ids: list[int] = self.tokenizer.encode(first, add_special_tokens=add_special_tokens)
        return ids + [token for piece in rest for token in self.tokenizer.encode(piece, add_special_tokens=False)]

    def _defused(self, messages: list[Message]) -> list[Message]:
        return [self._as_text({**message, "content": message.get("content") or ""}) for message in messages]

    def _as_text(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._as_text(key): self._as_text(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(self._as_text, value))
        if not isinstance(value, str):
            return value
        text = value.encode(errors="replace").decode()
        return self._special.sub(lambda match: match[0][0] + _BREAK + match[0][1:], text)

    def _after_reply(self, messages: list[Message]) -> str:
        _, found, rest = self._render([*_EXCHANGE, *messages]).partition(_MARKER)
        if not found:
            raise InputError("the model's chat template leaves earlier replies out, so it cannot take a second turn")
        return rest

    def _render(self, messages: list[Message], tools: list[Json] | None = None) -> str:
        if not self._templated:
            return "\n\n".join(message["content"] for message in messages)
        # A prompt that ends with the assistant's words asks the model to go on from them.
        prefilled = messages[-1]["role"] == "assistant"
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=not prefilled,
                continue_final_message=prefilled,
                **self._template_args,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the model's chat template refuses these messages: {error}") from None
        return text

    def _end_of_turn(self) -> int | None:
        """The special token with which the template closes a reply. Base models often do not declare it."""
        if not self._templated:
            return None
        closing = self.tokenizer.apply_chat_template(_EXCHANGE, tokenize=False).partition(_MARKER)[2].strip()
        ids: list[int] = self.tokenizer.encode(closing, add_special_tokens=False)
        return ids[0] if ids and ids[0] in self.tokenizer.added_tokens_decoder else None


def _context_limit(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length the whole batch changes frequencies, so a token would depend on its neighbours.
        return int(rope["original_max_position_embeddings"])
    return int(config.max_position_embeddings)


def check_teacher(name: str, chat: Chat, *, runs_here: bool) -> None:
    """The teacher is given the student's token ids, so each must mean the same to both."""
    with naming("distill.teacher"):
        check_model(name, runs_here=runs_here)
        with reading_model(name):
            theirs = AutoTokenizer.from_pretrained(root_model(name)).get_vocab()
    if differing := theirs.items() ^ chat.tokenizer.get_vocab().items():
        raise InputError(
            f"distill.teacher: '{name}' has another vocabulary than the model: they disagree on "
            f"{len(dict(differing))} tokens, such as {min(differing)[0]!r}. Choose a teacher with the same tokenizer."
        )
