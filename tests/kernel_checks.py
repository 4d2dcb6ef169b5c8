"""Triton's kernels against PyTorch's plain versions, on a GPU or in the interpreter."""

from unittest import mock

import torch

from rlrollout.model import attention, kernels
from rlrollout.sampler.drawing import Draws, draw


def check_attention_to_many_keys(device):
    from rlrollout.model.kernels.attention import attend_in_place

    torch.manual_seed(0)
    query, key, value = torch.randn(16, 3 * 24), torch.randn(900, 24), torch.randn(900, 24)
    visible = torch.rand(2, 1, 12, 704) < 0.5
    visible[0, 0, 0, 3:] = visible[1, 0, 5, :700] = False  # these see nothing in whole parts
    visible[..., 700] |= ~visible.any(-1)
    parts = torch.randperm(16), torch.randint(900, (4 * 704,)), torch.where(visible, 0.0, torch.finfo().min)
    given = [each.to(device) for each in (query, key, value, *parts)]
    for softcap in (None, 2.0):
        expected = attention._attend(query, key, value, attention._Gather(*parts), 0.3, softcap)
        torch.testing.assert_close(attend_in_place(*given[:3], given[3:], 0.3, softcap).cpu(), expected)


def check_drawing(device):
    torch.manual_seed(0)
    settings = torch.tensor([[1.0, 1.0, 1.0], [0.5, 1.0, 1.0], [1.7, 1.0, 1.0]] * 4)
    shares = torch.cat([torch.rand(10), torch.tensor([1e-15, 1.0])]).double()[None]
    kinds = frozenset({"plain", "scaled"})
    for vocabulary, softcap in ((4352, None), (2177, 3.0)):
        raw = torch.randn(12, vocabulary) * 2
        given = draw(raw.to(device, copy=True), softcap, Draws(shares.to(device), settings.to(device), kinds))
        with mock.patch.object(kernels, "available", return_value=False):
            expected = draw(raw, softcap, Draws(shares, settings, kinds))
        torch.testing.assert_close(given, expected, check_device=False, atol=1e-4, rtol=0)
