import asyncio
from itertools import count
from time import monotonic

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlrollout.buffer.group_buffer import GroupBuffer
from rlrollout.config.loading import load_config
from rlrollout.config.schema import RolloutConfig
from rlrollout.curriculum.choice import make_curriculum
from rlrollout.orchestrator.collector import Collector
from rlrollout.orchestrator.health import Health
from rlrollout.orchestrator.progress import Progress
from rlrollout.types import Group, Task


class Loop:
    """The orchestrator's use of the buffer, with no model."""

    def __init__(self, steps=100, **settings):
        self.config = RolloutConfig(**settings)
        self.buffer, self.ids, self.born = GroupBuffer(self.config, steps), count(), {}
        self.version = self.published = 0

    def admit(self):
        groups = [
            Group.of(next(self.ids), Task("t", "p"), 2)
            for _ in range(self.buffer.free_places(self.published, self.version))
        ]
        for group in groups:
            self.buffer.admit(group, self.published)
            self.born[group.id] = self.published
        return groups

    def train(self):
        batch = self.buffer.take(self.version)
        if batch:
            assert all(self.version - self.born[group.id] <= self.config.max_staleness for group in batch)
            self.version += 1
            self.admit()
            if self.version % self.config.sync_interval == 0:
                self.published = self.version
        return batch and [group.id for group in batch]


def test_the_learner_passes_a_slow_group_only_while_it_can_still_be_trained():
    loop = Loop(groups_per_step=1, max_staleness=1)
    slow, quick = loop.admit()
    loop.buffer.finish(quick)
    assert loop.train() == [quick.id]
    (newer,) = loop.admit()
    loop.buffer.finish(newer)
    assert loop.train() is None
    loop.buffer.finish(slow)
    assert [loop.train(), loop.train()] == [[slow.id], [newer.id]]


def test_refill_stops_at_its_cap_and_the_step_takes_what_there_is():
    loop = Loop(groups_per_step=2, max_staleness=0, max_refills=1)
    kept, dropped = loop.admit()
    loop.buffer.finish(kept)
    loop.buffer.discard(dropped)
    assert loop.train() is None
    loop.buffer.discard(*loop.admit())
    assert loop.admit() == [] and loop.train() == [kept.id]


def test_nothing_starts_that_the_run_has_no_step_for():
    assert len(Loop(steps=2, groups_per_step=3, max_staleness=8).admit()) == 6


@given(st.integers(1, 4), st.integers(0, 4), st.integers(0, 4), st.integers(0, 3), st.randoms(use_true_random=True))
def test_any_timing_keeps_the_bound_loses_nothing_and_never_stalls(size, staleness, interval, refills, random):
    interval = 1 + interval % (staleness + 1)
    loop = Loop(20, groups_per_step=size, max_staleness=staleness, sync_interval=interval, max_refills=refills)
    trained, discarded = [], []
    while loop.version < 20:
        loop.admit()
        assert len(loop.buffer.ready + loop.buffer.running) <= (staleness + 1) * size
        if batch := loop.train():
            trained += batch
            continue
        group = random.choice(loop.buffer.running)
        if random.random() < 0.4:
            loop.buffer.discard(group)
            discarded.append(group.id)
        else:
            loop.buffer.finish(group)
    left = [group.id for group in loop.buffer.ready + loop.buffer.running]
    assert sorted(trained + discarded + left) == list(loop.born)


@pytest.mark.parametrize(("sampler_share", "overlaps"), [(1.0, False), (0.1, True)])
def test_groups_start_during_learning_only_if_sampling_left_the_device_idle(sampler_share, overlaps):
    async def play(group):
        await asyncio.sleep(0.01)
        for episode in group.episodes:
            episode.reward = episode.member

    async def groups_running_during_the_second_step():
        config, progress = load_config("quickstart", ["rollout.max_staleness=1"]), Progress()
        curriculum = make_curriculum([Task("a", "b")], config.curriculum, config.env, 0)
        collector = Collector(config, curriculum, play, Health(config), progress, lambda: sampler_share * monotonic())
        for version in (0, 1):
            await collector.next_batch(version, version)
            collector.settle_batch()
            running = progress.groups_running
            await asyncio.sleep(0.05)
        await collector.halt()
        return running

    assert bool(asyncio.run(groups_running_during_the_second_step())) == overlaps
