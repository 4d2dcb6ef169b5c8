"""Reads and writes model weights, whole or as a LoRA adapter."""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from rlrollout.config.schema import LoraConfig, ModelConfig
from rlrollout.errors import InputError, describe, suggest
from rlrollout.model.source import adapter_base

_one_load_at_a_time = threading.Lock()  # while transformers loads, it patches classes for the whole process


@contextmanager
def reading_model(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"model.name: cannot load '{name}'. {describe(error)}") from None


def load_module(name: str, dtype: torch.dtype, *, merge: bool = True) -> Any:
    """Without `merge`, a folder's adapter stays beside the weights, as it was in training."""
    base = adapter_base(name)
    if base is None:
        with reading_model(name), _one_load_at_a_time:
            loaded: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, output_loading_info=True)
        module, report = loaded
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"model.name: '{name}' lacks {len(missing)} of its weights, such as {missing[0]}.")
        return module

    from peft import PeftModel

    with reading_model(name):
        adapted = PeftModel.from_pretrained(
            load_module(base, torch.float32 if merge else dtype), name, autocast_adapter_dtype=False
        )
    return cast_weights(adapted.merge_and_unload() if merge else adapted.get_base_model(), dtype)


def load_policy(config: ModelConfig, dtype: torch.dtype, seed: int) -> Any:
    """The model as it is trained: only the weights that training changes require a gradient."""
    module = load_module(config.name, dtype).requires_grad_(True)
    if config.lora:
        add_adapter(module, config.lora, config.name, seed)
    return module


def cast_weights(module: Any, dtype: torch.dtype) -> Any:
    """Unlike `module.to`, leaves buffers alone: rotary frequencies need all their bits."""
    for weight in module.parameters():
        if type(weight) is torch.nn.Parameter:  # FSDP casts a sharded one itself
            weight.data = weight.data.to(dtype)
    return module


def add_adapter(module: Any, lora: LoraConfig, base_name: str, seed: int) -> None:
    import peft

    head = module.get_output_embeddings()
    layers = {
        name.rpartition(".")[2]: type(layer).__name__
        for name, layer in module.named_modules()
        if type(layer).__name__ in ("Linear", "Conv1D") and layer is not head
    }
    for target in lora.targets or ():
        if target not in layers:
            raise InputError(f"model.lora.targets: the model has no layer '{target}'. {suggest(target, layers)}")
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,  # type: ignore[arg-type]
        target_modules=lora.targets or sorted(layers),
        fan_in_fan_out="Conv1D" in layers.values(),
        task_type="CAUSAL_LM",
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        peft.inject_adapter_in_model(config, module)
    module.peft_config["default"].base_model_name_or_path = base_name


def save_weights(module: Any, weights: dict[str, Tensor], folder: Path) -> None:
    """Writes the trainable `weights` as a model folder, or as an adapter folder under LoRA."""
    save_file(
        {_stored_name(name): tensor for name, tensor in weights.items()}, _file(weights, folder), {"format": "pt"}
    )
    if _is_adapter(weights):
        module.peft_config["default"].save_pretrained(str(folder))
    else:
        config = copy.deepcopy(module.config)
        config.dtype = torch.float32
        config.save_pretrained(folder)
        _write_generation_settings(module.generation_config, folder)


def write_model_folder(name: str, folder: Path, dtype: str) -> None:
    module = cast_weights(load_module(name, torch.float32), getattr(torch, dtype))
    settings, module.generation_config = module.generation_config, GenerationConfig()
    module.save_pretrained(folder)
    _write_generation_settings(settings, folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)


def _write_generation_settings(settings: Any, folder: Path) -> None:
    # Not `save_pretrained`, which refuses settings that many published models ship with.
    settings.to_json_file(folder / "generation_config.json")


def restore_weights(weights: dict[str, Tensor], folder: Path, part: Callable[[str, Tensor], Tensor]) -> None:
    stored = load_file(_file(weights, folder))
    for name, tensor in weights.items():
        tensor.data.copy_(part(name, stored[_stored_name(name)]))


def _is_adapter(weights: dict[str, Tensor]) -> bool:
    return any(".lora_" in name for name in weights)


def _file(weights: dict[str, Tensor], folder: Path) -> Path:
    return folder / ("adapter_model.safetensors" if _is_adapter(weights) else "model.safetensors")


def _stored_name(name: str) -> str:
    return f"base_model.model.{name.replace('.default.', '.')}" if ".lora_" in name else name
