import asyncio

import pytest

import rlrollout


def test_a_run_takes_tasks_rolls_out_reports_syncs_and_stops(project):
    seen = []
    with rlrollout.Run(project.config, ["run.steps=1000", "rollout.sync_interval=2", "eval.every=0"]) as run:

        def on_sync(version):
            seen.append((version, set(run.rollout("hello")[0].turns[0].versions)))
            if version == 2:
                run.add_tasks([{"prompt": "a new task", "answer": "1"}])
            if version == 6:
                run.stop()

        run.on_weight_sync(on_sync)
        summary = run.start().wait()
        bare, again, row, _ = run.rollout(["hello", {"prompt": "hello"}], samples=2)
        with pytest.raises(rlrollout.RunError, match="ended"):
            run.add_tasks(["too late"])
    assert seen == [(2, {2}), (4, {4}), (6, {6})]
    assert (summary["status"], summary["step"]) == ("stopped", 6) and summary == project.summary
    assert bare.reward is None and row.reward is not None and bare.text != again.text
    prompts = {turn["prompt"] for episode in project.episodes for turn in episode["turns"]}
    assert "a new task" in prompts and "hello" not in prompts
    project.assert_counts_add_up()


def test_added_tasks_are_checked_and_survive_a_resume(project):
    with rlrollout.Run(project.config, ["run.steps=1", "rollout=lockstep"]) as run:
        with pytest.raises(rlrollout.InputError, match="no 'prompt'"):
            run.add_tasks([{"question": "x"}])
        with pytest.raises(rlrollout.InputError, match="held out"):
            run.add_tasks([f"question {number}" for number in range(50)])
        run.add_tasks([f"new {number}" for number in range(20)])
        run.wait()
    rlrollout.train(project.config, ["run.steps=3"], resume=True)
    assert all(episode["task_id"].startswith("added task") for episode in project.episodes)


def test_an_async_callback_works_inside_a_running_loop_and_a_mapping_is_a_config(project, model_folder):
    seen = []

    async def on_sync(version):
        await asyncio.sleep(0)
        seen.append(version)

    async def notebook():
        config = {"model": {"name": str(model_folder)}, "env": {"path": "tasks.jsonl", "reward": "reward.py:score"}}
        with rlrollout.Run(config, ["run.steps=2", "rollout.max_new_tokens=4"]) as run:
            run.on_weight_sync(on_sync)
            return run.wait()

    assert asyncio.run(notebook())["status"] == "completed" and seen == [1, 2]


def test_a_failing_callback_saves_and_raises(project):
    with (
        pytest.raises(rlrollout.RunError, match="callback raised ZeroDivisionError"),
        rlrollout.Run(project.config) as run,
    ):
        run.on_weight_sync(lambda version: 1 / 0)
        run.wait()
    assert (project.summary["status"], len(project.lines("metrics.jsonl"))) == ("failed", 1)
    assert (project.run / "checkpoints" / "step-000001").is_dir()
    project.assert_counts_add_up()
