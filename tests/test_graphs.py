"""The CUDA-graph path on a CPU, with a recorder that is as strict as CUDA's: it replays kernels, never Python."""

import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlrollout.sampler import engine as engine_module
from rlrollout.sampler.graphs import DecodeGraphs
from rlrollout.sampler.packed_linear import join_linear_layers
from rlrollout.sampler.scheduler import Sequence
from rlrollout.types import Request, Serving


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation not in (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)
        result = operation(*args, **kwargs or {})
        self.calls.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        for operation, args, kwargs, result in self.calls:
            for kept, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


def record(function):
    with Tape() as tape:
        function()
    return tape.replay


@pytest.fixture(autouse=True)
def linear_layers_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(engine_module, "pack_linear_layers", lambda module, _: join_linear_layers(module) or {})


def with_graphs(learner, recorder=record, **settings):
    engine = tiny.make_engine(learner, **settings)
    engine.graphs = DecodeGraphs(engine._next_tokens, lambda: recorder)
    return engine


def assert_same(replies, expected):
    assert [reply.ids for reply in replies] == [reply.ids for reply in expected]
    for reply, other in zip(replies, expected, strict=True):
        assert reply.logprobs == pytest.approx(other.logprobs, abs=1e-4)
        assert (reply.versions, reply.truncated) == (other.versions, other.truncated)


@pytest.mark.parametrize(("kind", "temperature"), [("llama", 1.0), ("mistral", 0.7), ("qwen3", 0), ("gemma2", 1.0)])
def test_replayed_bursts_give_the_replies_of_single_steps_before_and_after_a_swap(kind, temperature, tmp_path):
    learner, prompts = tiny.make_learner(tiny.save_model(tmp_path, kind), "learner.lr=0.01"), tiny.branching_prompts()
    settings = {"stop_ids": range(12), "max_batch": 6}
    graphed, plain = with_graphs(learner, **settings), tiny.make_engine(learner, **settings)
    for _ in range(2):
        replies = tiny.sample(graphed, prompts, tokens=21, temperature=temperature)
        assert_same(replies, tiny.sample(plain, prompts, tokens=21, temperature=temperature))
        learner.train([tiny.make_group(prompts, replies, range(len(prompts)))])
        for engine in (graphed, plain):
            engine.load_weights(learner.network.trainable(), learner.version)
    assert graphed.graphs.working and 0 < len(graphed.graphs) < 8


def test_graphs_are_recorded_again_when_the_cache_moves(model_folder):
    learner, prompts = tiny.make_learner(model_folder), [[5, 6, 7], [8, 9]]
    engine = with_graphs(learner)
    tiny.sample(engine, prompts)
    tiny.sample(engine, [[number] * 50 for number in range(3, 30)])
    assert_same(tiny.sample(engine, prompts), tiny.sample(tiny.make_engine(learner), prompts))


def test_a_recording_that_goes_wrong_is_not_used(model_folder, caplog):
    learner, prompts = tiny.make_learner(model_folder), tiny.branching_prompts()
    engine = with_graphs(learner, lambda function: lambda: None)
    assert_same(tiny.sample(engine, prompts, tokens=20), tiny.sample(tiny.make_engine(learner), prompts, tokens=20))
    assert "without CUDA graphs" in caplog.text


def test_a_clients_settings_hold_in_a_replayed_burst(model_folder):
    learner, replies = tiny.make_learner(model_folder), []
    for engine in (with_graphs(learner), tiny.make_engine(learner)):
        asked = [(0.6, Serving(1.0, 0.5, 3)), (0.0, Serving(1.0)), (1.0, None)]
        sequences = [Sequence(Request([5, 6], 20, heat, (1,), None, serving)) for heat, serving in asked]
        engine.scheduler.waiting.extend(sequences)
        tiny.drain(engine)
        replies.append([sequence.completion for sequence in sequences])
    assert_same(*replies)
    graphed, plain = (each[0] for each in replies)
    assert graphed.policy_logprobs == pytest.approx(plain.policy_logprobs, abs=1e-4)
    assert [list(dict(row)) for row in graphed.alternatives] == [list(dict(row)) for row in plain.alternatives]


def test_two_samplers_share_joined_frozen_weights(model_folder):
    learner = tiny.make_learner(model_folder, "model.lora={rank:4,targets:[q_proj]}")
    first, weight = tiny.make_engine(learner), learner.network.module.model.layers[0].mlp.up_proj.weight
    place, second = weight.data_ptr(), tiny.make_engine(learner)
    assert weight.data_ptr() == place and weight.storage_offset()
    assert_same(*(tiny.sample(engine, tiny.branching_prompts()) for engine in (first, second)))
