"""Triton kernels, each one pass over memory where PyTorch takes several. Import one only if `available`."""

import logging
from functools import cache

import torch

from rlrollout.errors import describe

logger = logging.getLogger(__name__)

_OLDEST_GPU = (8, 0)


@cache
def available(device: torch.device) -> bool:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < _OLDEST_GPU:
        return False
    try:  # Triton needs a C compiler and Python's headers
        from rlrollout.model.kernels.logits import logsumexp

        logsumexp(torch.zeros(1, 16, device=device), None, 1.0)
    except Exception as error:
        logger.warning(f"Triton does not run here, so the GPU is slower. {describe(error)}")
        return False
    return True
