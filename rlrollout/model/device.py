"""Chooses where, and in what precision, the model runs."""

import psutil
import torch

from rlrollout.config.schema import ModelConfig
from rlrollout.errors import InputError


def choose_device(config: ModelConfig) -> torch.device:
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans each new shape afresh, and every tree has new shapes
    if config.device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(config.device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"model.device is '{config.device}', but PyTorch finds {torch.cuda.device_count()} CUDA devices."
        )
    return device


def choose_dtype(config: ModelConfig, device: torch.device) -> torch.dtype:
    if config.dtype != "auto":
        return torch.bfloat16 if config.dtype == "bfloat16" else torch.float32
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def is_recent_gpu(device: torch.device) -> bool:
    """Ampere or later, which the Triton kernels and FlashAttention need."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
