import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlrollout.config.schema import ModelConfig
from rlrollout.errors import RunError
from rlrollout.model.chat import Chat
from rlrollout.sampler.local import LocalSampler
from rlrollout.sampler.prefix_cache import PrefixCache
from rlrollout.sampler.scheduler import Sequence
from rlrollout.types import Request

PROMPT = list(range(10, 30))


def trained_a_lot(learner, engine):
    prompts = [PROMPT] * 4
    learner.train([tiny.make_group(prompts, tiny.sample(engine, prompts), [0, 1, 0, 1])])
    engine.load_weights(learner.network.trainable(), learner.version)


@pytest.mark.parametrize("temperature", [0.5, 1.0, 1.5])
def test_sampler_and_learner_agree_at_any_temperature(model_folder, temperature):
    learner = tiny.make_learner(model_folder, f"rollout.temperature={temperature}")
    replies = tiny.sample(tiny.make_engine(learner), [PROMPT] * 4, temperature=temperature)
    (batch,) = learner.pack([tiny.make_group([PROMPT] * 4, replies, [0, 1, 2, 3])])
    ratios = (batch.tree.logprobs(learner.network, temperature) - batch.sampled).exp()
    assert (ratios - 1).abs().max() < 1e-4
    expected = tiny.plain_logprobs(tiny.plain_model(model_folder), PROMPT, replies[0].ids, temperature)
    assert replies[0].logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_frequencies_follow_the_softmax_whatever_the_checkpoint_ships(tmp_path):
    tiny.save_model(tmp_path, initializer_range=0.4)
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "top_k": 1, "temperature": 0.1}')
    replies = tiny.sample(tiny.make_engine(tiny.make_learner(tmp_path)), [PROMPT] * 4000, tokens=1)
    counts = Counter(reply.ids[0] for reply in replies)
    expected = tiny.plain_model(tmp_path)(torch.tensor([PROMPT])).logits[0, -1].softmax(-1).detach()
    observed = torch.tensor([counts[token] / 4000 for token in range(tiny.VOCABULARY)])
    assert ((observed - expected).abs() < 4 * (expected / 4000).sqrt() + 1e-3).all()
    assert len(counts) > 20


def test_greedy_replies_equal_generate(model_folder):
    (reply,) = tiny.sample(tiny.make_engine(tiny.make_learner(model_folder)), [PROMPT], temperature=0)
    expected = tiny.plain_model(model_folder).generate(torch.tensor([PROMPT]), max_new_tokens=8, do_sample=False)
    assert reply.ids == expected[0, len(PROMPT) :].tolist()


def test_a_reply_does_not_depend_on_its_batch(model_folder):
    learner, prompts = tiny.make_learner(model_folder), [PROMPT, PROMPT, PROMPT[:5], [7, 8, 9]]
    together = tiny.sample(tiny.make_engine(learner), prompts)
    in_turn = tiny.sample(tiny.make_engine(learner, cache_tokens=30), prompts)
    assert [reply.ids for reply in together] == [reply.ids for reply in in_turn]
    assert together[0].ids != together[1].ids


def test_every_declared_stop_token_ends_a_reply_and_is_trained_on(tmp_path):
    tiny.save_model(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    chat, learner = Chat(ModelConfig(name=str(tmp_path))), tiny.make_learner(tmp_path)
    assert chat.stop_ids == {tiny.END, tiny.OTHER_END}
    replies = tiny.sample(tiny.make_engine(learner, chat.stop_ids), [PROMPT] * 64, tokens=40)
    stopped = [reply for reply in replies if tiny.OTHER_END in reply.ids]
    assert stopped and all(reply.ids[-1] == tiny.OTHER_END and not reply.truncated for reply in stopped)
    assert all(reply.truncated == (reply.ids[-1] not in chat.stop_ids) for reply in replies)
    metrics = learner.train([tiny.make_group([PROMPT] * 64, replies, range(64))])
    assert metrics["tokens_trained"] == sum(len(reply.ids) for reply in replies)


def test_the_templates_end_of_turn_stops_a_reply_though_undeclared(tmp_path):
    tiny.save_model(tmp_path, template=tiny.TEMPLATE.replace("<|end|>", "<|other|>"))
    assert Chat(ModelConfig(name=str(tmp_path))).stop_ids == {tiny.END, tiny.OTHER_END}


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2"])
@pytest.mark.parametrize("lora", ["null", "{rank:4}"])
def test_after_a_swap_a_repeated_prompt_is_sampled_as_by_a_cold_engine(kind, lora, tmp_path):
    learner = tiny.make_learner(tiny.save_model(tmp_path, kind), "learner.lr=0.05", f"model.lora={lora}")
    engine = tiny.make_engine(learner)
    trained_a_lot(learner, engine)
    (warm,), (cold,) = tiny.sample(engine, [PROMPT]), tiny.sample(tiny.make_engine(learner), [PROMPT])
    assert warm.logprobs == pytest.approx(cold.logprobs, abs=1e-4)
    assert set(warm.versions) == {1}
    assert learner.gap(tiny.make_group([PROMPT], [warm], [0]).episodes[0]) < 1e-4
    at_start = tiny.plain_logprobs(tiny.plain_model(tmp_path), PROMPT, warm.ids)
    assert (torch.tensor(warm.logprobs) - at_start).abs().max() > 0.1


def test_a_running_reply_goes_on_across_a_swap_and_a_new_one_shares_nothing_with_it(model_folder):
    learner = tiny.make_learner(model_folder, "learner.lr=0.05")
    engine = tiny.make_engine(learner, stop_ids=())
    trained_a_lot(learner, tiny.make_engine(learner))
    (running,) = tiny.submit(engine, [PROMPT])
    for _ in range(3):
        engine.step()
    engine.load_weights(learner.network.trainable(), 1)
    (later,) = tiny.sample(engine, [PROMPT])
    assert running.versions == [0] * 3 + [1] * 5
    assert learner.gap(tiny.make_group([PROMPT], [later], [0]).episodes[0]) < 1e-4


def test_a_group_computes_its_prompt_once(model_folder):
    engine = tiny.make_engine(tiny.make_learner(model_folder))
    tiny.submit(engine, [PROMPT] * 8 + [[*PROMPT[:15], 5, 6]] * 8)
    assert sum(last - first for _, first, last in engine.scheduler.admit()) == 19 + 1


def test_a_request_that_can_never_fit_names_the_setting(model_folder):
    with pytest.raises(RunError, match=r"sampler\.cache_tokens"):
        tiny.sample(tiny.make_engine(tiny.make_learner(model_folder), cache_tokens=10), [PROMPT])


def test_requests_join_and_leave_a_running_batch(model_folder):
    engine = tiny.make_engine(tiny.make_learner(model_folder), stop_ids=())

    async def scenario():
        with ThreadPoolExecutor(1) as thread:
            sampler = LocalSampler(engine, thread)
            long = asyncio.create_task(sampler.generate(Request(PROMPT, 900, 1.0, (0,))))
            await sampler.generate(Request(PROMPT, 2, 1.0, (1,)))
            await sampler.generate(Request(PROMPT[:9], 2, 1.0, (2,)))
            assert not long.done()
            long.cancel()
            await sampler.generate(Request(PROMPT, 2, 1.0, (3,)))
            await sampler.close()

    asyncio.run(scenario())
    engine.scheduler.cache.retire()
    assert engine.scheduler.cache.free == engine.scheduler.cache.capacity


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8) | st.integers(0, 5) | st.none(), max_size=60))
def test_the_cache_never_gives_one_slot_two_meanings_and_loses_none(actions):
    cache, live, version = PrefixCache(40), [], 0
    for action in actions:
        if action is None:
            cache.retire()
            version += 1
        elif isinstance(action, int):
            if live:
                cache.release(live.pop(action % len(live))[0])
        elif leaf := cache.acquire(action, 3):
            live.append((leaf, action, version))
        meanings = {}
        for leaf, prompt, born in live:
            assert [token for node in leaf.path() for token in node.tokens] == prompt
            for position, slot in enumerate(slot for node in leaf.path() for slot in node.slots):
                meaning = (born, prompt[: position + 1]) if position < len(prompt) - 1 else (leaf, position)
                assert meanings.setdefault(slot, meaning) == meaning and slot < 40
    for leaf, _, _ in live:
        cache.release(leaf)
    cache.retire()
    assert cache.free == 40


def count_rows(engine):
    rows = []
    engine._network.head.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    return rows


def test_equal_contexts_share_a_row_and_each_reply_is_as_if_alone(model_folder):
    learner, model = tiny.make_learner(model_folder), tiny.plain_model(model_folder)
    engine = tiny.make_engine(learner)
    rows = count_rows(engine)
    replies = tiny.sample(engine, [PROMPT] * 16, temperature=0.08)
    alone = tiny.sample(tiny.make_engine(learner, max_batch=1), [PROMPT] * 16, temperature=0.08)
    assert [reply.ids for reply in replies] == [reply.ids for reply in alone]
    beginnings = {tuple(reply.ids[:length]) for reply in replies for length in range(len(reply.ids))}
    assert 8 < sum(rows) == len(beginnings) < 0.7 * sum(len(reply.ids) for reply in replies)
    for reply in replies:
        assert reply.logprobs == pytest.approx(tiny.plain_logprobs(model, PROMPT, reply.ids, 0.08).tolist(), abs=1e-3)


def test_a_member_that_is_a_little_late_catches_up_and_its_next_turn_is_right(model_folder):
    engine = tiny.make_engine(tiny.make_learner(model_folder), stop_ids=())
    rows = count_rows(engine)

    def ask(prompt, member):
        engine.scheduler.waiting.append(sequence := Sequence(Request(prompt, 10, 0.0, (member,), member)))
        return sequence.completion

    early = ask(PROMPT, 0)
    engine.step(), engine.step()
    late = ask(PROMPT, 1)
    tiny.drain(engine)
    assert early.ids == late.ids and sum(rows) == 12
    engine.scheduler.cache.end(0)
    second = ask(prompt := [*PROMPT, *late.ids, 7], 1)
    tiny.drain(engine)
    expected = tiny.plain_logprobs(tiny.plain_model(model_folder), prompt, second.ids)
    assert second.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
