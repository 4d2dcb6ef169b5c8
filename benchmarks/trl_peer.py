"""Trains the working folder's config with TRL's GRPOTrainer, at the fastest CPU settings that we have found."""

import json
import runpy
import sys
import time
from pathlib import Path

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

config = json.loads(Path("config.yaml").read_text())
rollout = config["rollout"]
score = runpy.run_path("reward.py")["score"]


class Clock(TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.last = time.perf_counter()

    def on_step_end(self, *_, **__):
        now = time.perf_counter()
        with Path("peer.jsonl").open("a") as file:
            print(json.dumps({"seconds": now - self.last, "tokens": self.tokens}), file=file)
        self.last = now


clock = Clock()


def reward(completion_ids, **columns):
    clock.tokens = sum(map(len, completion_ids))
    return score(completion_ids=completion_ids, **columns)


GRPOTrainer(
    model=config["model"]["name"],
    reward_funcs=reward,
    train_dataset=Dataset.from_list([json.loads(line) for line in Path("tasks.jsonl").read_text().splitlines()]),
    callbacks=[clock],
    args=GRPOConfig(
        output_dir="peer",
        max_steps=int(sys.argv[1]),
        num_generations=rollout["group_size"],
        per_device_train_batch_size=rollout["group_size"] * rollout["groups_per_step"],
        max_completion_length=rollout["max_new_tokens"],
        learning_rate=config["learner"]["lr"],
        model_init_kwargs={"dtype": "bfloat16"},
        gradient_checkpointing=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    ),
).train()
