"""Turns messages into a model's tokens, and its tokens into text."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from rlrollout.config.schema import ModelConfig
from rlrollout.errors import InputError
from rlrollout.model.loading import reading_model
from rlrollout.model.source import root_model
from rlrollout.types import Message

_MARKER = "rlrollout-reply-marker"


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
        declared = [self.tokenizer.eos_token_id, model_config.eos_token_id, self._end_of_turn()]
        with suppress(OSError):  # a model need not have generation settings
            declared.append(GenerationConfig.from_pretrained(name).eos_token_id)
        stops = [token for entry in declared for token in (entry if isinstance(entry, list) else [entry])]
        self.stop_ids = frozenset(token for token in stops if token is not None)

    def encode_prompt(self, messages: list[Message]) -> list[int]:
        """The tokens after which the model's reply begins."""
        ids: list[int] = self.tokenizer.encode(self._render(messages), add_special_tokens=not self._templated)
        return ids

    def decode_reply(self, ids: list[int]) -> str:
        body = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        text: str = self.tokenizer.decode(body, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text

    def save(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)

    def _render(self, messages: list[Message]) -> str:
        if not self._templated:
            return "\n\n".join(message["content"] for message in messages)
        # A prompt that ends with the assistant's words asks the model to go on from them.
        prefilled = messages[-1]["role"] == "assistant"
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages,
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
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARKER}]
        closing = self.tokenizer.apply_chat_template(exchange, tokenize=False).partition(_MARKER)[2].strip()
        ids: list[int] = self.tokenizer.encode(closing, add_special_tokens=False)
        return ids[0] if ids and ids[0] in self.tokenizer.added_tokens_decoder else None


def _context_limit(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length the whole batch changes frequencies, so a token would depend on its neighbours.
        return int(rope["original_max_position_embeddings"])
    return int(config.max_position_embeddings)
