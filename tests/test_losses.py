"""Each loss against an example worked by hand."""

import math

import pytest
import torch

from rlrollout.config.schema import LearnerConfig
from rlrollout.learner.advantages import advantages
from rlrollout.learner.losses import LOSSES, Tokens, kl_estimate, m2po_mask

# Two episodes: three tokens with advantage 1, and one with advantage -2.
#            pi    mu    pi_old    pi/mu  pi/pi_old  pi_old/mu
# token 0   0.30  0.20   0.24       1.5     1.25       1.2
# token 1   0.12  0.02   0.12       6       1          6
# token 2   0.40  0.80   0.80       0.5     0.5        1
# token 3   0.35  0.50   0.50       0.7     0.7        1
PI, MU, OLD = [0.3, 0.12, 0.4, 0.35], [0.2, 0.02, 0.8, 0.5], [0.24, 0.12, 0.8, 0.5]
GAINS = [1.0, 1.0, 1.0, -2.0]
LOG = [math.log(p) for p in PI]
GSPO_RATIO, GSPO_WEIGHT = 0.625 ** (1 / 3), 7.2 ** (1 / 3)

# The objective's value, and its derivative by each log pi.
WORKED = {
    "cispo": ((1.5 * LOG[0] + 5 * LOG[1] + 0.5 * LOG[2] - 1.4 * LOG[3]) / 4, [1.5 / 4, 5 / 4, 0.5 / 4, -1.4 / 4]),
    "default": ((1.5 * LOG[0] + 5 * LOG[1] - 1.4 * LOG[3]) / 4, [1.5 / 4, 5 / 4, 0, -1.4 / 4]),
    "ppo": ((1.2 + 1.2 + 0.5 - 1.6) / 4, [0, 0, 0.5 / 4, 0]),
    "grpo": (((1.2 * 1.2 + 5 + 0.5) / 3 - 1.6) / 2, [0, 5 / 6, 0.5 / 6, 0]),
    "dr_grpo": ((1.2 * 1.2 + 5 + 0.5 - 1.6) / 20, [0, 5 / 20, 0.5 / 20, 0]),
    "dapo": ((1.2 * 1.25 + 5 + 0.5 - 1.6) / 4, [1.5 / 4, 5 / 4, 0.5 / 4, 0]),
    "gspo": ((GSPO_WEIGHT * GSPO_RATIO - 2 * 0.9997) / 2, [GSPO_WEIGHT * GSPO_RATIO / 6] * 3 + [0]),
    # Tokens 0, 1 and 3 have moved their advantage's way, with squares 0.164, 3.21 and 0.127. The budget is 0.15.
    "m2po": ((1.5 + 0.5 - 1.4) / 4, [1.5 / 4, 0, 0.5 / 4, -1.4 / 4]),
}


def objective(name, logprobs, sampled):
    loss, gains, episodes = LOSSES[name], torch.tensor(GAINS), torch.tensor([0, 0, 0, 1])
    values = loss.objective(
        Tokens(logprobs, sampled, torch.tensor(OLD).log(), gains, episodes), loss.limits(LearnerConfig())
    )
    if loss.batch_mask:
        values = values * loss.batch_mask(logprobs.detach() - sampled, gains, 0.15)
    return (values * torch.tensor(loss.episode_weights([3, 1], token_budget=10))[episodes]).sum()


@pytest.mark.parametrize("name", LOSSES)
def test_worked_example(name):
    logprobs = torch.tensor(LOG, requires_grad=True)
    value = objective(name, logprobs, torch.tensor(MU).log())
    value.backward()
    assert value.item() == pytest.approx(WORKED[name][0], abs=1e-5)
    assert logprobs.grad.tolist() == pytest.approx(WORKED[name][1], abs=1e-5)


@pytest.mark.parametrize("name", LOSSES)
def test_a_very_rare_token_leaves_everything_finite(name):
    logprobs = torch.tensor(LOG, requires_grad=True)
    value = objective(name, logprobs, torch.full((4,), -200.0))
    value.backward()
    assert value.isfinite() and logprobs.grad.isfinite().all()


def test_m2po_masks_nothing_within_its_budget():
    assert m2po_mask(torch.tensor([0.1, -0.25, 3.0]), torch.tensor([1.0, -1.0, -1.0]), 0.04).all()


def test_a_small_gap_over_a_long_episode_keeps_its_gradient():
    logprobs = torch.full((2000,), -1.0, requires_grad=True)
    tokens = Tokens(logprobs, logprobs.detach() - 0.012, logprobs.detach(), torch.ones(2000), torch.zeros(2000).long())
    LOSSES["default"].objective(tokens, LOSSES["default"].limits(LearnerConfig())).sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([math.exp(0.012)] * 2000, abs=1e-5)


def test_kl_estimate():
    estimate = kl_estimate(torch.tensor([0.5, 0.25]).log(), torch.tensor([0.5, 0.5]).log())
    assert estimate.tolist() == pytest.approx([0, 1 - math.log(2)])


def test_advantages_are_centred_by_group_and_scaled_on_request():
    groups = [[0.0, 2.0], [5.0, 5.0, 8.0]]
    assert advantages(groups, "none") == [[-1, 1], [-1, -1, 2]]
    assert advantages(groups, "group")[0] == pytest.approx([-(0.5**0.5), 0.5**0.5], rel=1e-3)
    assert advantages(groups, "batch")[0] == pytest.approx([-1 / 9.5**0.5, 1 / 9.5**0.5], rel=1e-3)


@pytest.mark.parametrize("scale", ["none", "group", "batch"])
def test_rounding_never_inflates_advantages(scale):
    assert advantages([[0.35] * 8], scale) == [[0.0] * 8]
    assert max(map(abs, advantages([[0.35] * 7 + [0.95]], scale)[0])) < 3
