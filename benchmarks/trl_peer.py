"""Trains the working folder's config with TRL's GRPOTrainer, at the fastest settings that we have found.

Arguments: the number of steps, then any of `continuous` (its other way to sample) and `learn` (stop at 85% success).
"""

import json
import runpy
import sys
import time
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

steps, *options = sys.argv[1:]
config = json.loads(Path("config.yaml").read_text())
model, rollout = config["model"], config["rollout"]
native_bfloat16 = model["device"] != "cpu" or torch.cpu._is_avx512_bf16_supported()  # emulated, it is slower
score = runpy.run_path("reward.py")["score"]


class Clock(TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.last = time.perf_counter()

    def on_step_end(self, args, state, control, **_):
        if model["device"] != "cpu":
            torch.cuda.synchronize()
        now = time.perf_counter()
        with Path("peer.jsonl").open("a") as file:
            print(json.dumps({"seconds": now - self.last, "tokens": self.tokens, "success": self.success}), file=file)
        self.last = now
        control.should_training_stop |= "learn" in options and self.success >= 0.85


clock = Clock()


def reward(completion_ids, **columns):
    rewards = score(completion_ids=completion_ids, **columns)
    if rollout["max_turns"] == 1:
        clock.tokens = sum(map(len, completion_ids))
    clock.success = sum(each >= config["env"].get("success_threshold", 0.99) for each in rewards) / len(rewards)
    return rewards


@torch.no_grad()
def take_turns(prompts, trainer):
    """One `generate` call for each turn, as in TRL's own tool loop."""
    tokenizer, observe = trainer.processing_class, runpy.run_path("env.py")["observe"]
    rows = [tokenizer.apply_chat_template(p, add_generation_prompt=True, return_dict=False) for p in prompts]
    completions, masks = [[] for _ in rows], [[] for _ in rows]
    for turns_left in reversed(range(rollout["max_turns"])):
        contexts = [row + completion for row, completion in zip(rows, completions, strict=True)]
        inputs = tokenizer.pad({"input_ids": contexts}, padding_side="left", return_tensors="pt")
        replies = trainer.model.generate(**inputs, generation_config=trainer.generation_config)
        for completion, mask, ids in zip(
            completions, masks, replies[:, inputs["input_ids"].shape[1] :].tolist(), strict=True
        ):
            ended = tokenizer.eos_token_id in ids
            reply = ids[: ids.index(tokenizer.eos_token_id) + 1] if ended else ids
            text = f"<|im_end|>\n<|im_start|>user\n{observe()}<|im_end|>\n<|im_start|>assistant\n"
            seen = tokenizer.encode(text)[ended:] if turns_left else []
            completion += reply + seen
            mask += [1] * len(reply) + [0] * len(seen)
    clock.tokens = sum(map(sum, masks))
    return {"prompt_ids": rows, "completion_ids": completions, "logprobs": None, "env_mask": masks}


GRPOTrainer(
    model=model["name"],
    reward_funcs=reward,
    train_dataset=Dataset.from_list([json.loads(line) for line in Path("tasks.jsonl").read_text().splitlines()]),
    callbacks=[clock],
    peft_config=model["lora"]
    and LoraConfig(r=model["lora"]["rank"], target_modules="all-linear", task_type="CAUSAL_LM"),
    rollout_func=take_turns if rollout["max_turns"] > 1 else None,
    args=GRPOConfig(
        output_dir="peer",
        seed=config["run"].get("seed", 0),
        max_steps=int(steps),
        num_generations=rollout["group_size"],
        per_device_train_batch_size=min(32, rollout["group_size"] * rollout["groups_per_step"]),
        gradient_accumulation_steps=max(1, rollout["group_size"] * rollout["groups_per_step"] // 32),
        max_completion_length=rollout["max_new_tokens"],
        learning_rate=config["learner"]["lr"],
        lr_scheduler_type="constant",
        # To learn at this rate it needs float32 weights, as bfloat16 rounds the updates away.
        model_init_kwargs={"dtype": "bfloat16" if native_bfloat16 and "learn" not in options else "float32"},
        bf16=native_bfloat16,
        gradient_checkpointing=False,
        use_cpu=model["device"] == "cpu",
        use_transformers_continuous_batching="continuous" in options,
        save_strategy="no",
        report_to="none",
    ),
).train()
