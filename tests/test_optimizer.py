import pytest
import tiny
import torch
from torch.profiler import profile

from rlrollout.config.schema import LearnerConfig
from rlrollout.learner import optimizer
from rlrollout.model import allocator


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("passes", [1, 9])
def test_updates_in_pieces_and_kept_buffers_equal_pytorchs_adamw(monkeypatch, dtype, passes):
    monkeypatch.setitem(optimizer._NUMBERS_AT_ONCE, "cpu", 50)
    monkeypatch.setattr(allocator, "_HUGE_NUMBERS", 100)
    torch.manual_seed(0)
    plain = [torch.nn.Parameter(torch.randn(shape)) for shape in ((23, 11), (7,), (5, 9))]
    weights = {str(number): torch.nn.Parameter(each.detach().clone()) for number, each in enumerate(plain)}
    config = LearnerConfig(weight_decay=0.1)
    ours = optimizer.MasterOptimizer(weights, dtype, config)
    theirs = torch.optim.AdamW(plain, lr=0.01, betas=config.betas, weight_decay=0.1)
    for scale in (1, 2**-12, 4):  # the second is not clipped
        theirs.zero_grad()
        for _ in range(passes):
            slopes = [torch.randint(-8, 9, each.shape) * scale for each in plain]  # exact in bfloat16
            ours.backward(sum((each * slope).sum() for each, slope in zip(weights.values(), slopes, strict=True)))
            sum((each * slope).sum() for each, slope in zip(plain, slopes, strict=True)).backward()
        norm = torch.nn.utils.clip_grad_norm_(plain, config.max_grad_norm)
        theirs.step()
        assert ours.update(0.01) == pytest.approx(float(norm))
        for name, expected in zip(weights, plain, strict=True):
            torch.testing.assert_close(ours.masters[name], expected.detach())
            assert torch.equal(weights[name], ours.masters[name].to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_later_step_allocates_nothing_as_large_as_the_vocabulary_table(tmp_path, dtype):
    learner = tiny.make_learner(tiny.save_model(tmp_path, vocab_size=300_000, hidden_size=64), dtype=dtype)
    engine, prompts, weights = tiny.make_engine(learner), [[5, 6], [7, 8]], learner.network.trainable()

    def step():
        group = tiny.make_group(prompts, tiny.sample(engine, prompts, tokens=2), range(2))
        with learner.optimizer.borrowing(engine.release_weights(weights)):
            assert learner.train([group])["logprob_gap"] < (1e-4 if dtype == torch.float32 else 0.03)
        engine.load_weights(weights, learner.version)

    step()
    with profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiled:
        step()
    assert 0 < max(event.self_cpu_memory_usage for event in profiled.events()) < learner.network.head.weight.nbytes / 2


def test_the_samplers_table_holds_a_gradient_only_while_it_is_lent(tmp_path):
    learner = tiny.make_learner(tiny.save_model(tmp_path, vocab_size=300_000, hidden_size=64))
    engine, prompts, weights = tiny.make_engine(learner), [[5, 6], [7, 8]], learner.network.trainable()
    group = tiny.make_group(prompts, tiny.sample(engine, prompts, tokens=2), range(2))
    with learner.optimizer.borrowing(lent := engine.release_weights(weights)):
        learner.backward(learner.pack([group]))
        assert [weights[name].grad.data_ptr() for name in lent] == [each.data_ptr() for each in lent.values()] != []
    engine.load_weights(weights, learner.version)
    before = tiny.sample(engine, prompts, tokens=2)
    learner.train([group])
    engine.scheduler.cache.retire()
    assert tiny.sample(engine, prompts, tokens=2) == before
