"""Seconds per optimiser step on a GPU, beside the faster of TRL's two ways to sample without vLLM."""

import sys

from benchmarks.harness import ROOT, measure, report
from benchmarks.step import compare
from benchmarks.workloads import Workload, unrelated


def save_random_model(shape, scratch):
    measure([sys.executable, ROOT / "benchmarks" / "random_model.py", shape, scratch / shape], scratch)
    return str(scratch / shape)


def workload(model, **changes):
    return Workload(5, unrelated(512, 512), model, groups=16, tokens=256, device="cuda", **changes)


def run(scratch):
    import torch

    if not torch.cuda.is_available():
        yield report("GPU", "not measured: there is no CUDA device")
        return
    model = save_random_model("0.5B", scratch)
    yield compare("GPU", workload(model), scratch, steps=13, peer_steps=3, peer_variants=[[], ["continuous"]])[0]
