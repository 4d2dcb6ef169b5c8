"""The step benchmark on other shapes of work."""

from benchmarks.step import compare
from benchmarks.workloads import SHAPES


def run(scratch):
    for label, workload in SHAPES.items():
        yield compare(label, workload, scratch, steps=5, peer_steps=3)[0]
