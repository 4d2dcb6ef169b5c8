"""Weights as NumPy arrays, which Ray moves without pickling. NumPy has no bfloat16, so int16 stands for it."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def to_arrays(weights: Mapping[str, Tensor]) -> dict[str, NDArray[Any]]:
    def array(weight: Tensor) -> NDArray[Any]:
        return (weight.view(torch.int16) if weight.dtype == torch.bfloat16 else weight).cpu().numpy()

    return {name: array(weight.detach()) for name, weight in weights.items()}


def from_arrays(weights: Mapping[str, Any]) -> dict[str, Tensor]:
    """Tensors pass as they are."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Ray's are read-only, and are only read
        tensors = {name: torch.as_tensor(weight) for name, weight in weights.items()}
    return {name: each.view(torch.bfloat16) if each.dtype == torch.int16 else each for name, each in tensors.items()}
