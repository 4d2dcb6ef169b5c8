"""A prompt that several passes share is computed once, and the gradient is that of one pass."""

import gc
import random
import weakref

import pytest
import tiny
import torch

from rlrollout.learner.stems import KeysAndValues, choose_stems
from rlrollout.model import attention, layout, path_attention
from rlrollout.model.source import SUPPORTED_TYPES
from rlrollout.types import Completion


def groups(system=50, own=5, members=4, seed=0):
    generator = random.Random(seed)

    def words(count):
        return [generator.randrange(3, 300) for _ in range(count)]

    shared, made = words(system), []
    for number in range(2):
        replies = [Completion([3 + member, *words(29)], [-5.7] * 30, [0] * 30) for member in range(members)]
        made.append(tiny.make_group([shared + words(own)] * members, replies, range(members), number))
    return made


def check_against_one_pass(folder, batch, *settings, stems=1, device="cpu", dtype=torch.float32, tolerance=1e-5):
    gradients = []
    for budget in (10_000, 120):
        learner = tiny.make_learner(
            folder, f"learner.micro_batch_tokens={budget}", *settings, device=device, dtype=dtype
        )
        for name, weight in learner.network.trainable().items():
            if "lora_B" in name:  # at zero, it would hide the other half's gradient
                weight.data.fill_(0.02)
        learner.backward(passes := learner.pack(batch))
        gradients.append(tiny.gradient(learner).float())
    assert len(passes) >= 4 and len({each.tree.stem for each in passes} - {None}) == stems
    assert (gradients[1] - gradients[0]).norm() < tolerance * gradients[0].norm()


@pytest.mark.parametrize("kind", SUPPORTED_TYPES)
def test_each_architecture_gives_the_gradient_of_one_pass(kind, tmp_path):
    check_against_one_pass(tiny.save_model(tmp_path, kind), groups())


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    "setting", ["model.lora={rank:4,targets:[q_proj]}", "model.lora={rank:4}", "learner.kl_coef=1", "learner.loss=m2po"]
)
def test_so_do_other_ways_to_train(model_folder, setting, recompute):
    check_against_one_pass(model_folder, groups(), setting, f"learner.recompute={recompute}")


def test_a_stem_may_have_nothing_to_train(tmp_path):
    folder = tiny.save_model(tmp_path, num_hidden_layers=1)
    check_against_one_pass(folder, groups(), "model.lora={rank:4,targets:[down_proj]}")


def test_long_prompts_get_a_stem_each(model_folder, monkeypatch):
    monkeypatch.setattr(layout, "_SHORTEST_TRUNK", 64)
    check_against_one_pass(model_folder, groups(system=8, own=150), stems=2)


def test_a_long_stretch_after_a_short_stem_or_a_cached_prefix_is_still_a_trunk(model_folder, monkeypatch):
    real, lengths = attention._attend_in_order, set()
    monkeypatch.setattr(layout, "_SHORTEST_TRUNK", 64)
    monkeypatch.setattr("rlrollout.sampler.engine._TILES_PER_PASS", 1)
    monkeypatch.setattr(attention, "_attend_in_order", lambda *a: lengths.add((len(a[0]), len(a[1]))) or real(*a))
    batch = [group for seed in range(2) for group in groups(system=20, own=150, members=2, seed=seed)]
    check_against_one_pass(model_folder, batch, stems=2)
    assert (128, 148) in lengths
    lengths.clear()
    engine, prompt = tiny.make_engine(tiny.make_learner(model_folder)), batch[0].episodes[0].turns[0].prompt_ids
    tiny.sample(engine, [prompt[:21]])
    (reply,) = tiny.sample(engine, [prompt])
    expected = tiny.plain_logprobs(tiny.plain_model(model_folder), prompt, reply.ids)
    assert lengths == {(149, 169)} and reply.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("fails_in_the_stem", [False, True])
def test_a_stem_that_does_not_fit_is_freed_and_given_up(model_folder, monkeypatch, caplog, fails_in_the_stem):
    real, written = KeysAndValues.write, []

    def write(store, layer, *given):
        if layer and bool(store.layers) == fails_in_the_stem:
            raise torch.OutOfMemoryError
        seen = real(store, layer, *given)
        written.extend(map(weakref.ref, store.layers.values()))
        return seen

    monkeypatch.setattr(KeysAndValues, "write", write)
    settings = ["learner.recompute=true", "learner.micro_batch_tokens=120"]
    cramped = tiny.make_learner(model_folder, *settings).train(groups())
    assert cramped["grad_norm"] == pytest.approx(tiny.make_learner(model_folder).train(groups())["grad_norm"], rel=1e-4)
    gc.collect()
    assert "its own prompt" in caplog.text and written and all(each() is None for each in written)


def test_flash_attention_is_given_the_stems_keys(model_folder, monkeypatch):
    monkeypatch.setattr(path_attention, "serves", lambda *_: True)
    monkeypatch.setattr(path_attention, "flash", path_attention.plain)
    check_against_one_pass(model_folder, groups())


def test_a_step_computes_each_token_once_and_no_epoch_reuses_a_stem(model_folder):
    learners = [
        tiny.make_learner(model_folder, f"learner.micro_batch_tokens={budget}", "learner.epochs=3", "learner.lr=0.01")
        for budget in (10_000, 120)
    ]
    rows = []
    learners[1].network.module.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: rows.append(ids[0].numel())
    )
    whole, split = (learner.train(groups(own=1)) for learner in learners)
    assert sum(rows) == 3 * split["tokens_packed"] and split["tokens_packed"] == whole["tokens_packed"] + 2
    assert split["loss"] == pytest.approx(whole["loss"], abs=1e-4)


def test_imitation_shares_a_stem_too(model_folder):
    learners = [tiny.make_learner(model_folder, f"learner.micro_batch_tokens={budget}") for budget in (10_000, 120)]
    episodes = [episode for group in groups() for episode in group.episodes]
    whole, split = ([learner.imitate(episodes, 0.01) for _ in range(2)] for learner in learners)
    assert split == pytest.approx(whole, abs=1e-3) and whole[1] < whole[0]


def test_the_runs_that_save_most_are_chosen():
    system, first, second = [1] * 20, [2] * 100, [3] * 100
    assert choose_stems([system, system], 20) == [(1, 0), (1, 0)]
    assert choose_stems([system] * 3 + [[]], 20) == [(3, 20), (1, 0)]
    assert choose_stems([system + first] * 2 + [system + second] * 2, 20) == [(2, 120), (2, 120)]
    assert choose_stems([first + system] * 2 + [first] * 2, 20) == [(4, 100)]
