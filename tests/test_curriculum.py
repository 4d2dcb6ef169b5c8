import json
from collections import Counter

import pytest
import tiny

from rlrollout.config.schema import CurriculumConfig
from rlrollout.curriculum.records import Record, recent_rate
from rlrollout.curriculum.tiered import TieredCurriculum
from rlrollout.curriculum.tiers import order_tiers
from rlrollout.errors import InputError
from rlrollout.types import Task


def make(sizes, skills=False, **settings):
    tasks = [
        Task(f"{tier}/{n}", "p", columns={"tier": tier, "skill": n % 2 if skills else None})
        for tier, size in enumerate(sizes)
        for n in range(size)
    ]
    return TieredCurriculum(tasks, order_tiers(tasks, None), CurriculumConfig(**settings), 0)


def run(curriculum, groups, outcome):
    drawn = []
    for _ in range(groups):
        drawn.append(curriculum.next_task())
        successes = outcome(drawn[-1])
        curriculum.record(drawn[-1], successes, len(set(successes)) > 1)
    return drawn


def test_the_rate_favours_recent_outcomes():
    assert recent_rate([1, 0, 1]) == pytest.approx((0.85**2 + 1) / (0.85**2 + 0.85 + 1)) and recent_rate([]) == 0


@pytest.mark.parametrize(
    ("successes", "rule", "groups"),
    [([1, 1, 1, 1], "share", 3), ([1, 1, 1, 0], "share", 8), ([1, 0, 0, 0], "share", None), ([1, 0, 0, 0], "any", 3)],
)
def test_promotion_and_the_fast_track(successes, rule, groups):
    curriculum = make([20, 20], group_rule=rule)
    drawn = run(curriculum, (groups or 100) - 1, lambda _: successes)
    assert curriculum.stats()["tier"] == "0" and max(drawn) < 20
    run(curriculum, 1, lambda _: successes)
    assert curriculum.stats()["tier"] == ("1" if groups else "0")


def test_late_and_failed_results_do_not_count_for_the_new_tier():
    curriculum = make([20, 20, 20])
    for number in [curriculum.next_task() for _ in range(12)]:
        curriculum.record(number, [True])
    run(curriculum, 20, lambda _: [])
    assert (curriculum.stats()["tier"], curriculum.stats()["tier_groups"], curriculum.stats()["tried"]) == ("1", 0, 12)


def test_a_task_in_flight_is_not_given_out_again_until_all_are():
    curriculum = make([10, 1])
    run(curriculum, 30, lambda _: [True, False])
    assert len({curriculum.next_task() for _ in range(10)}) == 10
    assert len({curriculum.next_task() for _ in range(10)}) == 10


def test_intervals_lengthen_only_when_due_and_a_lapse_revokes_mastery():
    record, intervals = Record(), []
    for now in range(1, 200):
        if record.priority(now):
            record.update(1, False, now, 0.7)
            intervals.append(record.interval)
    assert intervals == [0, 0, 3, 6, 12, 24, 48, 96, 192]
    record.update(1, False, 200, 0.7)
    assert record.interval == 192
    record.update(0, False, 201, 0.7)
    assert record.interval == 3
    record.update(0, False, 202, 0.7)
    assert not record.mastered


def test_new_and_weak_tasks_come_first_and_hopeless_ones_do_not_take_over():
    curriculum = make([30])
    outcomes = [[True] * 4, [True, False, False, False], [False] * 4]
    assert len(set(run(curriculum, 15, lambda number: outcomes[number % 3]))) >= 13
    counts = Counter(number % 3 for number in run(curriculum, 1500, lambda number: outcomes[number % 3]))
    assert counts[1] > 3 * counts[0] > 0 and counts[1] > 3 * counts[2] > 0
    stats = curriculum.stats()
    assert stats["mastered"] == 10 and list(stats["weak_spots"].values()) == [0] * 5


def test_earlier_tiers_are_reviewed():
    drawn = run(make([500, 500], review_share=0.2), 1000, lambda number: [number < 500])
    assert 0.15 < sum(number < 500 for number in drawn) / 1000 < 0.25


def test_reviews_go_to_the_earlier_tier_that_is_still_weak():
    curriculum = make([2, 2, 2, 2, 50], review_share=0.4)
    while curriculum.promote():
        pass
    drawn = run(curriculum, 1000, lambda number: [True, number < 6])
    assert 0.3 < sum(number in (6, 7) for number in drawn) / 1000 < 0.45


def test_tasks_of_one_skill_share_a_record():
    curriculum = make([200], skills=True)
    drawn = run(curriculum, 100, lambda number: [number % 2 == 0, True])
    assert len(set(drawn)) > 50 and curriculum.stats()["weak_spots"] == {"1": 0.5}
    assert (curriculum.stats()["tried"], curriculum.stats()["mastered"]) == (2, 1)


def test_a_restored_curriculum_goes_on_the_same():
    first, second = make([8, 8, 8]), make([8, 8, 8])

    def outcome(number):
        return [number < 12, number % 2 == 0, True]

    run(first, 20, outcome)
    first.add([Task("new", "p", columns={"tier": 2})])
    second.restore(json.loads(json.dumps(first.state())))
    assert run(first, 80, outcome) == run(second, 80, outcome) and first.stats() == second.stats()


def test_only_played_tasks_are_remembered():
    curriculum = make([100_000, 100_000])
    run(curriculum, 100, lambda _: [True, False])
    assert len(json.dumps(curriculum.state())) < 15_000


@pytest.mark.parametrize(
    ("tiers", "given", "expected"),
    [
        ([10, "2", 1], None, "1 2 10"),
        (["Hard", "easy"], None, "easy Hard"),
        ("ba", None, "b a"),
        ("ba", ["a", "b"], "a b"),
    ],
)
def test_the_order_of_tiers(tiers, given, expected):
    assert order_tiers([Task("t", "p", columns={"tier": tier}) for tier in tiers], given) == expected.split()


def test_a_missing_or_unlisted_tier_is_named():
    with pytest.raises(InputError, match="line 2: it has no 'tier'"):
        order_tiers([Task("line 1", "p", columns={"tier": 1}), Task("line 2", "p", columns={"tier": ""})], None)
    with pytest.raises(InputError, match="Did you mean 'easy'"):
        order_tiers([Task("line 1", "p", columns={"tier": "esy"})], ["easy"])


def test_a_run_climbs_its_tiers_resumes_there_and_is_mastered_only_at_the_top(cli, project):
    tiny.write_lines(project.folder / "tasks.jsonl", [{"prompt": f"q {n}", "tier": n % 3} for n in range(90)])
    project.reward("def score(completions, tier): return [1 + n * (tier[0] == 1) for n in range(len(completions))]")
    settings = ["curriculum.min_groups=12", "curriculum.fast_track_rate=1", "rollout=lockstep", "eval.tasks=18"]
    result = cli("train", "config.yaml", "run.steps=1", *settings)
    assert "tier 1 (2 of 3)" in result.stderr and list(project.lines("evals.jsonl")[0]["by_tier"]) == ["0", "1", "2"]
    cli("train", "config.yaml", "run.steps=50", "--resume", "curriculum.review_share=0", *settings)
    assert project.summary["status"] == "mastered"
    assert [step["curriculum"]["tier"] for step in project.lines("metrics.jsonl")][:2] == ["1", "2"]
    project.assert_counts_add_up()
