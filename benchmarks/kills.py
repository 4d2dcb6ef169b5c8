"""A tiny model's run, killed at 50 random moments and resumed each time."""

import json
import os
import sys

from benchmarks.harness import ROOT, read_lines, report, save_tiny_model

KILLS, TASKS, STEPS = 50, 40, 600
REWARD = "def score(completion_ids): return [ids[0] % 4 == 0 for ids in completion_ids]"


def run(scratch):
    sys.path.append(str(ROOT / "tests"))
    os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    import killing

    (scratch / "reward.py").write_text(REWARD)
    (scratch / "tasks.jsonl").write_text("\n".join(json.dumps({"prompt": f"task {n}"}) for n in range(TASKS * 5 // 4)))
    (config := scratch / "config.yaml").write_text(
        f"run: {{steps: {STEPS}}}\nmodel: {{name: {save_tiny_model(scratch / 'model')}}}\n"
        "env: {path: tasks.jsonl, reward: 'reward.py:score'}\nlearner: {lr: 1e-4, schedule: cosine}\n"
        "rollout: {group_size: 4, groups_per_step: 2, max_new_tokens: 6}\ncheckpoint: {every: 3}\neval: {every: 7}"
    )

    def train(name, staleness, kills):
        settings = [f"run.dir={scratch / name}", f"rollout.max_staleness={staleness}"]
        return killing.train_and_kill(config, settings, kills, 12)

    train("calm", 0, 0)
    kills, calm, shaken = (
        train("shaken", 0, KILLS),
        killing.record(scratch / "calm"),
        killing.record(scratch / "shaken"),
    )
    differing = sorted(name for name in calm.keys() | shaken.keys() if calm.get(name) != shaken.get(name))
    figures = f"{kills} kills; of {len(calm)} records, these differ: {differing[:5]}"
    yield report("lock-step", figures, "none", kills == KILLS and not differing)
    kills, steps = train("async", 2, KILLS), [each["step"] for each in read_lines(scratch / "async" / "metrics.jsonl")]
    met = killing.accounts_for_each_task_once(scratch / "async", TASKS) and steps == list(range(1, STEPS + 1))
    yield report("asynchronous", f"{kills} kills", "each task and step once", met and kills == KILLS)
