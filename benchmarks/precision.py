"""How far the faster precisions stray from plain float32, on the replies to one prompt of the usual step."""

import torch

import rlrollout
from benchmarks.harness import read_lines, report
from benchmarks.workloads import USUAL
from rlrollout.config.loading import load_config
from rlrollout.learner.learner import Learner
from rlrollout.model.device import choose_dtype
from rlrollout.types import Group, Task


def logprobs_and_gradient(path, dtype, group):
    config, device = load_config(path, [f"model.dtype={dtype}"]), torch.device("cpu")
    learner = Learner(config, device, choose_dtype(config.model, device))
    learner.backward(batches := learner.pack([group]))
    gradients = learner.optimizer.gradients()
    return torch.cat([each.old for each in batches]), torch.cat([gradients[n].flatten() for n in sorted(gradients)])


def run(scratch):
    USUAL.write(scratch, 1)
    with rlrollout.Run(path := scratch / "config.yaml", [f"run.dir={scratch / 'run'}"]) as sampler:
        episodes = sampler.rollout(read_lines(scratch / "tasks.jsonl")[:1], samples=USUAL.size)
    group, errors = Group(0, Task("task", "prompt"), episodes), {}
    exact_logprobs, exact_gradient = logprobs_and_gradient(path, "float32", group)
    for dtype in ("auto", "bfloat16"):
        logprobs, gradient = logprobs_and_gradient(path, dtype, group)
        errors[dtype] = float((gradient - exact_gradient).norm() / exact_gradient.norm())
        report(
            dtype,
            f"log-probs differ by {(logprobs - exact_logprobs).abs().mean():.4f}, gradients by {errors[dtype]:.2%}",
        )
    share = errors["auto"] / errors["bfloat16"]
    yield report("auto over bfloat16", f"{share:.2f}", "1 at most", share <= 1)
