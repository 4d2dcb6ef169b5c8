import math
import random

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from rlrollout.config.schema import LearnerConfig
from rlrollout.learner.losses import LOSSES
from rlrollout.learner.optimizer import default_rate, scheduled_share
from rlrollout.learner.packing import PackedTree, Sample, split_by_budget
from rlrollout.model.logprobs import LogitTransform, token_logprobs
from rlrollout.model.products import Products
from rlrollout.types import Completion

PROMPT = list(range(10, 30))


def sampled_group(learner, rewards=(0, 1, 0.5, 1)):
    prompts = [PROMPT] * len(rewards)
    return tiny.make_group(prompts, tiny.sample(tiny.make_engine(learner), prompts), rewards)


def uneven_stale_groups():
    generator = random.Random(0)

    def reply(length):
        ids = [generator.randrange(3, 300) for _ in range(length)]
        return Completion(ids, [generator.gauss(-5.8, 0.5) for _ in ids], [0] * length)

    return [
        tiny.make_group([PROMPT] * 4, [reply(length) for length in (1, 9, 4, 17)], [1, 0, 0.3, 0]),
        tiny.make_group([PROMPT[:12]] * 3, [reply(length) for length in (20, 2, 6)], [0, 2, 1], 1),
    ]


@pytest.mark.parametrize("loss", LOSSES)
def test_the_gradient_is_the_same_in_any_number_of_micro_batches(model_folder, loss):
    gradients = {}
    for budget in (1000, 60, 1):
        learner = tiny.make_learner(model_folder, f"learner.loss={loss}", f"learner.micro_batch_tokens={budget}")
        batches = learner.pack(uneven_stale_groups())
        learner.backward(batches)
        gradients[len(batches)] = tiny.gradient(learner)
    assert list(gradients) == [1, 2, 6] and gradients[1].norm() > 0.01  # a reply of one token adds no input
    for count in (2, 6):
        torch.testing.assert_close(gradients[count], gradients[1], atol=1e-6, rtol=1e-4)


def test_the_default_step_is_the_plain_policy_gradient(model_folder):
    learner, plain = tiny.make_learner(model_folder), tiny.plain_model(model_folder)
    group = sampled_group(learner, [1, None, 0])
    (batch,) = learner.pack([group])
    assert sorted(set(batch.advantages.tolist())) == [-0.5, 0.5]
    learner.backward([batch])
    good, bad = (tiny.plain_logprobs(plain, PROMPT, group.episodes[i].turns[0].completion_ids) for i in (0, 2))
    (-(0.5 * good.sum() - 0.5 * bad.sum()) / (len(good) + len(bad))).backward()
    expected = torch.cat([weight.grad.flatten() for weight in plain.parameters()])
    torch.testing.assert_close(tiny.gradient(learner), expected, atol=1e-5, rtol=1e-3)


def test_editing_one_sample_leaves_its_neighbour_unchanged(model_folder):
    network = tiny.make_learner(model_folder).network

    def second_logprobs(first_reply):
        samples = [Sample(PROMPT + reply, [20, 21, 22], []) for reply in (first_reply, [50, 51, 52])]
        return PackedTree(samples, network).logprobs(network, 1.0)[3:]

    torch.testing.assert_close(second_logprobs([40, 41, 42]), second_logprobs([50, 7, 8]), atol=1e-6, rtol=0)


def test_the_final_stop_token_is_learned_when_it_is_also_the_padding(model_folder):
    learner = tiny.make_learner(model_folder, "learner.lr=0.01")
    before = tiny.plain_logprobs(tiny.plain_model(model_folder), PROMPT, [40, tiny.END]).tolist()
    replies = [Completion([40, tiny.END], before, [0, 0]), Completion([41], [-5.0], [0])]
    assert learner.train([tiny.make_group([PROMPT] * 2, replies, [1, 0])])["tokens_trained"] == 3
    after = PackedTree([Sample([*PROMPT, 40, tiny.END], [21], [])], learner.network).logprobs(learner.network, 1.0)
    assert after.item() > before[1] + 0.1


def test_dropout_is_off(tmp_path):
    learner = tiny.make_learner(tiny.save_model(tmp_path, "gpt2", resid_pdrop=0.1, attn_pdrop=0.1))
    (batch,) = learner.pack([sampled_group(learner)])
    assert torch.equal(batch.tree.logprobs(learner.network, 1.0), batch.tree.logprobs(learner.network, 1.0))


def test_a_gradient_that_is_not_finite_changes_nothing(model_folder):
    learner, control = tiny.make_learner(model_folder), tiny.make_learner(model_folder)
    good, bad = sampled_group(learner), sampled_group(learner)
    bad.episodes[0].turns[0].logprobs[0] = math.nan
    assert learner.train([good]) and learner.train([bad]) is None and learner.version == 1
    learner.train([good])
    for _ in range(2):
        control.train([good])
    assert torch.equal(tiny.flat_weights(learner), tiny.flat_weights(control))


def test_small_updates_survive_bfloat16(model_folder):
    moved = {}
    for dtype in (torch.float32, torch.bfloat16):
        learner = tiny.make_learner(model_folder, "learner.lr=1e-6", dtype=dtype)
        start, groups = tiny.flat_weights(learner), uneven_stale_groups()[:1]
        for _ in range(100):
            learner.train(groups)
        moved[dtype] = (tiny.flat_weights(learner) - start).norm().item()
    assert moved[torch.bfloat16] == pytest.approx(moved[torch.float32], rel=0.05)
    assert moved[torch.float32] > 0.005


def test_epochs_are_real_updates(model_folder):
    thrice, once = tiny.make_learner(model_folder, "learner.epochs=3"), tiny.make_learner(model_folder)
    group = sampled_group(once)
    assert thrice.train([group])["updates"] == 3 and thrice.version == 1
    for _ in range(3):
        once.train([group])
    torch.testing.assert_close(tiny.flat_weights(thrice), tiny.flat_weights(once))


@pytest.mark.parametrize("lora", ["null", "{rank:4}"])
def test_kl_is_measured_from_the_starting_model_and_holds_the_policy_near_it(model_folder, lora):
    def final_kl(coefficient):
        learner = tiny.make_learner(model_folder, f"learner.kl_coef={coefficient}", f"model.lora={lora}")
        group = sampled_group(learner)
        history = [learner.train([group])["kl"] for _ in range(15)]
        assert history[0] == pytest.approx(0, abs=1e-6)
        return history[-1]

    assert 0 < final_kl(10) < final_kl(1e-6) / 5


def test_lora_trains_the_adapters_alone(model_folder):
    learner = tiny.make_learner(model_folder, "model.lora.rank=4", "model.lora.targets=[q_proj]")
    assert sorted(name.split(".")[-3] for name in learner.optimizer.masters) == ["lora_A"] * 2 + ["lora_B"] * 2


def test_truncated_episodes_can_be_masked(model_folder):
    learner = tiny.make_learner(model_folder, "learner.mask_truncated=true")
    group = sampled_group(learner, [1, 0])
    group.episodes[1].truncated = True
    assert set(learner.pack([group])[0].advantages.tolist()) == {0.5, 0}


def test_default_rates_and_schedules():
    assert [default_rate(135_000_000, False), default_rate(7e9, False), default_rate(7e9, True)] == [2e-5, 1e-6, 1e-5]
    config = LearnerConfig(schedule="linear", warmup_steps=1)
    assert [scheduled_share(config, step, 5) for step in range(1, 6)] == [0.5, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(softcap=3.0, temperature=0.7)])
def test_chunked_logprobs_equal_the_naive_ones(transform):
    torch.manual_seed(0)
    hidden, weight = torch.randn(37, 8, requires_grad=True), torch.randn(101, 8, requires_grad=True)
    targets, upstream = torch.randint(101, (37,)), torch.randn(37)
    logits = hidden @ weight.T
    logits = (logits / 3).tanh() * 3 / 0.7 if transform.softcap else logits
    naive = logits.log_softmax(-1)[range(37), targets]
    chunked = token_logprobs(hidden, weight, targets, transform, Products(), block_logits=37 * 16)
    torch.testing.assert_close(chunked, naive)
    chunked.backward(upstream)
    torch.testing.assert_close((hidden.grad, weight.grad), torch.autograd.grad(naive, (hidden, weight), upstream))


def test_logit_memory_does_not_grow_with_length():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    for tokens in (64, 2048):
        hidden, weight = torch.randn(tokens, 4, requires_grad=True), torch.randn(2000, 4, requires_grad=True)
        with Largest() as largest:
            targets = torch.zeros(tokens).long()
            token_logprobs(hidden, weight, targets, LogitTransform(), Products(), 1 << 14).sum().backward()
        assert largest.size == 1 << 14


@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=9), min_size=1, max_size=12), st.integers(1, 30))
def test_micro_batches_hold_each_sample_once_within_the_budget(sequences, budget):
    samples = [Sample(tokens, [len(tokens) - 1], [0.0]) for tokens in sequences]
    parts = split_by_budget(samples, budget)
    assert sorted(index for part in parts for index in part) == list(range(len(samples)))
    for part in parts:
        prefixes = {tuple(sequences[index][:end]) for index in part for end in range(1, len(sequences[index]))}
        first = len(sequences[part[0]]) - 1
        assert len(prefixes) <= max(budget, first + min(first, budget) // 2)


def test_a_group_with_a_prompt_over_the_budget_computes_it_once():
    samples = [Sample([task] * 2000 + [member] * 30, [2029], [0.0]) for task in (1, 2) for member in range(3, 11)]
    assert split_by_budget(samples, 768) == [list(range(8)), list(range(8, 16))]
    assert len(split_by_budget(samples, 1)) == 16
