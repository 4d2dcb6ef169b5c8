"""The shapes of step that are timed. Each is written as files, which both trainers then read."""

import json
import random
from dataclasses import dataclass

SYSTEM = (
    "You operate a cloud account through the AWS command line. Reply with exactly one aws command and nothing else. "
    * 4
)
REWARD = "import random\n\ndef score(completions, **_):\n    return [random.random() for _ in completions]\n"
ENVIRONMENT = """
import random

def observe():  # 24 tokens, with the template's
    return f"Request {random.randint(10000, 99999)} is still pending, try the next one."

class Env:
    def reset(self):
        self.turns = 0

    def step(self, reply):
        self.turns += 1
        return observe(), random.random(), self.turns == 6
"""
WORDS = """river market engine window teacher garden winter signal paper bridge doctor forest letter planet coffee
island machine story mountain camera village theory dinner ocean library soldier music factory shadow journey"""


def bucket_request(rng):
    request = f"Create an S3 bucket named logs-{rng.randint(100, 999)} in region us-east-1 and explain."
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": request}]


def unrelated(low, high):
    """Plain text, since the chat template would add a system message of its own. Each word is one token."""
    return lambda rng: " ".join(rng.choices(WORDS.split(), k=rng.randint(low, high) - 6)) + ". Tell a long story:"


@dataclass
class Workload:
    target: float
    prompt: object = bucket_request
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    groups: int = 4
    size: int = 8
    tokens: int = 32
    turns: int = 1
    lora: int | None = None
    device: str = "cpu"

    def write(self, folder, steps):
        rng = random.Random(0)
        prompts = [self.prompt(rng) for _ in range(max(200, 2 * steps * self.groups))]
        (folder / "tasks.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        (folder / "reward.py").write_text(REWARD)
        (folder / "env.py").write_text(ENVIRONMENT)
        config = {
            "run": {"dir": "run", "steps": steps},
            "model": {
                "name": self.model,
                "device": self.device,
                "lora": self.lora and {"rank": self.lora},
                "chat_template": not isinstance(prompts[0], str),
            },
            "env": {"path": "tasks.jsonl"}
            | ({"target": "env.py:Env"} if self.turns > 1 else {"reward": "reward.py:score"}),
            "rollout": {
                "group_size": self.size,
                "groups_per_step": self.groups,
                "max_new_tokens": self.tokens,
                "max_turns": self.turns,
            },
            # TRL's default rate. A higher one would let random rewards change the replies' length.
            "learner": {"lr": 1e-6},
            "checkpoint": {"every": 0},
            "eval": {"tasks": 0},
        }
        (folder / "config.yaml").write_text(json.dumps(config))


USUAL = Workload(5)
SHAPES = {
    "uneven": Workload(4, unrelated(50, 250)),
    "small groups": Workload(3, groups=8, size=4),
    "large groups": Workload(4, groups=2, size=16),
    "LoRA": Workload(4, lora=16),
    "larger model": Workload(4, model="HuggingFaceTB/SmolLM2-360M-Instruct", groups=2),
    "six turns": Workload(4, groups=2, tokens=16, turns=6),
    "long replies": Workload(2, unrelated(20, 20), tokens=128),
}
