"""Finds a model and checks that we can run it exactly, without loading it."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlrollout.errors import InputError, not_found
from rlrollout.types import Json

# Each is tested against a plain forward pass. Others may place positions, masks or logits in ways that we would miss.
SUPPORTED_TYPES = (
    "gemma",
    "gemma2",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "llama",
    "mistral",
    "olmo2",
    "phi3",
    "qwen2",
    "qwen3",
    "smollm3",
)

ADAPTER_CONFIG = "adapter_config.json"
TINKER_FILE = "tinker.json"
_SAMPLED_STRETCHES = 1024


@contextmanager
def naming(key: str) -> Iterator[None]:
    """For a model that another key than `model.name` names."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error).replace("model.name", key, 1)) from None


def adapter_base(name: str) -> str | None:
    """The model that a folder's adapter belongs to, if the folder holds an adapter."""
    file = Path(name, ADAPTER_CONFIG)
    return str(_read_json(file)["base_model_name_or_path"]) if file.is_file() else None


def root_model(name: str) -> str:
    """The full model under any adapters."""
    base = adapter_base(name)
    return name if base is None else root_model(base)


def weights_fingerprint(name: str) -> str | None:
    """Of stretches spread over the weights' files, or None if this machine has none."""
    config = _config_file(root_model(name), download=False)
    files = sorted(config.parent.glob("model*.safetensors")) if config else []
    hasher = hashlib.blake2b(digest_size=16)
    for path in files:
        with path.open("rb") as file:
            for offset in range(0, size := path.stat().st_size, size // _SAMPLED_STRETCHES + 1):
                file.seek(offset)
                hasher.update(file.read(4096))
    return hasher.hexdigest() if files else None


def key_value_numbers(config: Any) -> int:
    """In one token's keys and values, over all layers."""
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    return int(2 * config.num_hidden_layers * heads * head_width(config))


def head_width(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def check_model(name: str, *, download: bool = True, runs_here: bool = True) -> None:
    file = _config_file(root_model(name), download)
    if file is None or not runs_here:
        return
    if file.with_name(TINKER_FILE).exists():
        raise InputError(f"model.name: the weights of '{name}' are on Tinker, so it needs backend.kind=tinker.")
    config = _read_json(file)
    kind = config.get("model_type")
    if kind not in SUPPORTED_TYPES:
        raise InputError(
            f"model.name: '{name}' is of type '{kind}', which is not supported. "
            f"The supported types are {', '.join(SUPPORTED_TYPES)}."
        )
    for feature in ("quantization_config", "use_bidirectional_attention"):
        if config.get(feature):
            raise InputError(f"model.name: '{name}' sets '{feature}', which is not supported.")


def _config_file(name: str, download: bool) -> Path | None:
    if Path(name).is_absolute():
        if not Path(name).exists():
            raise not_found("model.name", Path(name))
        if not Path(name, "config.json").is_file():
            raise InputError(f"model.name: '{name}' is not a model folder or a run: it has no config.json.")
        return Path(name, "config.json")

    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        if isinstance(cached := try_to_load_from_cache(name, "config.json"), str):
            return Path(cached)
        return Path(hf_hub_download(name, "config.json")) if download else None
    except (OSError, ValueError) as error:
        raise InputError(
            f"model.name: '{name}' is not a folder, and could not be fetched from the Hugging Face Hub. "
            f"Check the name, and log in if the model is gated. ({str(error).strip().splitlines()[0]})"
        ) from None


def _read_json(file: Path) -> Json:
    try:
        return dict(json.loads(file.read_bytes()))
    except (TypeError, ValueError) as error:
        raise InputError(f"model.name: {file} is not a JSON object: {error}") from None
