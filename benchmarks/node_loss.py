"""The quickstart on two Ray nodes, one of which is killed in mid-run."""

from statistics import median

from benchmarks.harness import report

LOST_AFTER_STEP = 8


def run(scratch):
    import rlrollout
    from rlrollout.orchestrator.cluster.connection import set_ray_defaults, without_calling_out

    set_ray_defaults(on_loopback=True)
    from ray.cluster_utils import Cluster

    room = {"object_store_memory": 2 << 30}
    with without_calling_out():
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **room})
    try:
        _, doomed = (cluster.add_node(num_cpus=1, **room) for _ in range(2))
        with rlrollout.Run("quickstart", [f"ray.address={cluster.address}", f"run.dir={scratch / 'run'}"]) as run:
            run.on_weight_sync(lambda step: step == LOST_AFTER_STEP and cluster.remove_node(doomed, False))
            summary = run.wait()
    finally:
        cluster.shutdown()
    swap = median(step["wait_seconds"] for step in run.progress.metrics[: LOST_AFTER_STEP - 1])
    report("weights to two workers", f"{swap:.2f} s")
    counts, before, after = summary["episodes"], *(summary[f"{end}_eval"]["success_rate"] for end in ("first", "last"))
    yield report("episodes", str(counts), "they add up", sum(counts.values()) == 2 * counts["started"])
    yield report("held out", f"{before:.0%} to {after:.0%} in {summary['seconds']:.0f} s", "80%", after >= 0.8)
