"""Triton kernels, each one pass over memory where PyTorch takes several. Import one only if `available`."""

import logging
from functools import cache

import torch

from rlrollout.errors import describe
from rlrollout.model.device import is_recent_gpu

logger = logging.getLogger(__name__)


@cache
def available(device: torch.device) -> bool:
    if not is_recent_gpu(device):
        return False
    try:  # Triton needs a C compiler and Python's headers
        from rlrollout.model.kernels.logits import logsumexp

        logsumexp(torch.zeros(1, 16, device=device), None, 1.0)
    except Exception as error:
        logger.warning(f"Triton does not run here, so the GPU is slower. {describe(error)}")
        return False
    return True
