"""Runs the named benchmarks, or all, and exits 1 if one misses its target."""

import sys
import tempfile
from importlib import import_module
from pathlib import Path

BENCHMARKS = [
    "startup",
    "step",
    "shapes",
    "race",
    "precision",
    "gpu",
    "learning",
    "wire",
    "staleness",
    "curriculum",
    "aws_step",
    "aws",
    "proxy",
    "serving",
    "control",
    "scaling",
    "node_loss",
    "width",
    "hopeless",
    "kills",
    "big_report",
    "soak",
]

names = sys.argv[1:] or BENCHMARKS
if unknown := set(names) - set(BENCHMARKS):
    sys.exit(f"There is no benchmark {', '.join(unknown)}. Choose from: {', '.join(BENCHMARKS)}.")
met = []
for name in names:
    print(f"\n== {name}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        met += import_module(f"benchmarks.{name}").run(Path(scratch))
sys.exit(0 if all(met) else 1)
