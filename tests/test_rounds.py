import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

import rlrollout
from rlrollout.batches import Batch
from rlrollout.config.scaling import Budget
from rlrollout.orchestrator.rounds import Rounds


class Workers:
    """Each fragment has ten steps of two agents, and rewards that name it. A worker in `held` waits for `go`."""

    def __init__(self, count, held=(), steps=10):
        self.members, self.held, self.steps = [SimpleNamespace(number=number) for number in range(count)], held, steps
        self.made, self.go, self.rounds = 0, asyncio.Event(), Rounds(self)

    async def healthy(self):
        return self.members

    async def job(self, member, workers):
        self.made += 1
        rewards = np.full(2 * self.steps, self.made)
        if member.number in self.held:
            await self.go.wait()
        return Batch({"shared": {"rewards": rewards}}, self.steps)

    def sample(self, **budget):
        return self.rounds.sample(Budget(**budget), self.job)


def names(sampled):
    return sorted(set(sampled.batch.policies["shared"]["rewards"].tolist()))


def test_a_budget_is_a_floor_and_the_surplus_comes_first_next_time():
    async def play():
        workers = Workers(3)
        first = await workers.sample(env_steps=35)
        assert (first.batch.env_steps, first.rounds, first.carried_over, first.short) == (40, 2, 20, False)
        assert [each["env_steps"] for each in first.metrics] == [20, 10, 10]
        second = await workers.sample(agent_steps=40)
        assert (names(first), names(second), second.rounds) == ([1, 2, 3, 4], [5, 6], 0)
        assert list((await workers.sample()).by_worker) == [0, 1, 2]

    asyncio.run(play())


def test_a_surplus_that_would_grow_too_old_joins_at_once():
    async def play():
        workers = Workers(4)
        assert names(await workers.sample(env_steps=10)) == [1]
        assert names(await workers.rounds.sample(Budget(env_steps=10), workers.job, carry_from=1)) == [2, 3, 4]

    asyncio.run(play())


def test_a_late_worker_holds_up_one_round_and_its_fragment_is_kept():
    async def play():
        workers = Workers(2, held=[0])
        assert names(await workers.sample(env_steps=30, round_timeout=0.05)) == [2, 3, 4]
        workers.go.set()
        await asyncio.sleep(0.01)
        assert names(await workers.sample(env_steps=10)) == [1]

    asyncio.run(play())


@pytest.mark.parametrize(("held", "steps", "words"), [([0], 10, "deadline of 0.2 s"), ([], 0, "empty rounds")])
def test_a_short_batch_says_why(held, steps, words):
    sampled = asyncio.run(Workers(1, held, steps).sample(env_steps=5, deadline=0.2))
    assert sampled.short and words in sampled.shortfall and sampled.batch.env_steps == 0


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_language_model_trains_to_a_budget_and_resumes(project, staleness):
    settings = ["rollout.env_steps=20", f"rollout.max_staleness={staleness}"]
    rlrollout.train(project.config, settings)
    rlrollout.train(project.config, [*settings, "run.steps=5"], resume=True)
    steps = project.lines("metrics.jsonl")
    assert len(steps) == 5 and all(step["env_steps"] >= 20 and step["staleness_max"] <= staleness for step in steps)
    assert project.summary["episodes"]["trained"] == sum(step["env_steps"] for step in steps)
    project.assert_counts_add_up()


def test_a_language_model_is_sampled_from_python(project):
    with rlrollout.Run(project.config) as run:
        sampled, at_random = run.sample(env_steps=10), run.sample(random_actions=True)
        with pytest.raises(rlrollout.InputError, match="env_steps"):
            run.sample(env_step=3)
    assert sampled.batch.policies["shared"]["rewards"].tolist() == [each.reward for each in sampled.batch.episodes]
    assert (sampled.batch.env_steps, len(sampled.batch.groups), sampled.metrics[0]["worker"]) == (16, 4, 0)
    assert len({logprob for each in at_random.batch.episodes for logprob in each.turns[0].logprobs}) == 1
