"""Seconds per optimiser step on a CPU, beside TRL's best settings."""

import json
import shutil
import sys
from statistics import fmean

from benchmarks.harness import RLROLLOUT, ROOT, measure, measure_peer, read_lines, report
from benchmarks.workloads import USUAL

MEMORY_GB = 4


def compare(label, workload, scratch, steps=9, peer_steps=4, peer_variants=((),)):
    """Neither side's first step is timed. Ours samples for two steps at a time, so an even number are."""
    workload.write(scratch, steps + 1)
    ours = measure([RLROLLOUT, "train", "config.yaml"], scratch)
    timed = read_lines(scratch / "run" / "metrics.jsonl")[1:-1]
    shutil.rmtree(scratch / "run")
    seconds, tokens, packed = (
        fmean(step[key] for step in timed) for key in ("step_seconds", "tokens_trained", "tokens_packed")
    )
    peers = []
    for variant in peer_variants:
        peer, logged = measure_peer(scratch, peer_steps, *variant)
        peers.append((*(fmean(step[key] for step in logged[1:]) for key in ("seconds", "tokens")), peer.peak_gb))
    peer_seconds, peer_tokens, peer_gb = min(peers)
    arguments = [
        workload.model,
        workload.device,
        packed,
        tokens,
        2 * workload.groups * workload.size,
        bool(workload.lora),
    ]
    measure([sys.executable, ROOT / "benchmarks" / "floor.py", json.dumps(arguments)], scratch)
    floor = float((scratch / "output.log").read_text().split()[-1])
    report(f"{label}: TRL", f"{peer_seconds:.2f} s a step, {peer_tokens:.0f} reply tokens, peak {peer_gb:.1f} GB")
    report(
        f"{label}: rlrollout",
        f"{seconds:.2f} s a step, {tokens:.0f} reply tokens, peak {ours.peak_gb:.2f} GB; "
        f"its matrix products alone take {floor:.2f} s, {floor / seconds:.0%}",
    )
    ratio = peer_seconds / seconds
    return report(f"{label}: ratio", f"{ratio:.1f}x", f"{workload.target}x", ratio >= workload.target), ours.peak_gb


def run(scratch):
    met, peak = compare("usual", USUAL, scratch)
    yield met
    yield report("usual: memory", f"{peak:.2f} GB", f"under {MEMORY_GB} GB", peak < MEMORY_GB)
