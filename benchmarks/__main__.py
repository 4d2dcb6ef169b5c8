"""Runs the named benchmarks, or all, and exits 1 if one misses its target."""

import sys
import tempfile
from pathlib import Path

from benchmarks import learning, startup, step

BENCHMARKS = {"startup": startup.run, "step": step.run, "learning": learning.run}

names = sys.argv[1:] or list(BENCHMARKS)
if unknown := set(names) - BENCHMARKS.keys():
    sys.exit(f"There is no benchmark {', '.join(unknown)}. Choose from: {', '.join(BENCHMARKS)}.")
met = []
for name in names:
    print(f"\n== {name}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        met += BENCHMARKS[name](Path(scratch))
sys.exit(0 if all(met) else 1)
