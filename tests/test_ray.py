"""A real Ray, with several nodes on loopback. The tests share it, so they run in one process."""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from statistics import fmean

import psutil
import pytest
import tiny
import torch
from killing import wait_until
from safetensors.torch import load_file
from test_control import COUNTER

import rlrollout
from rlrollout.orchestrator.cluster.connection import set_ray_defaults, without_calling_out

pytestmark = pytest.mark.xdist_group("ray")

ALARMED_REWARD = """
import signal
from pathlib import Path
from helpers.limits import LOW

def score(completion_ids, **columns):
    signal.signal(signal.SIGALRM, lambda *_: None)  # raises anywhere but on a main thread
    assert (Path(__file__).parent / "words.txt").read_text() == "beside the code"
    return [sum(token < LOW for token in ids) / len(ids) for ids in completion_ids]
"""


@pytest.fixture(scope="module")
def cluster():
    set_ray_defaults(on_loopback=True)
    from ray.cluster_utils import Cluster

    with without_calling_out():
        nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    nodes.add_node(num_cpus=3)
    yield nodes
    nodes.shutdown()


@contextmanager
def extra_node(cluster, **settings):
    node = cluster.add_node(**settings)
    yield node
    if node in cluster.worker_nodes:
        cluster.remove_node(node, allow_graceful=False)


@pytest.fixture
def counter(project, cluster):
    (project.folder / "env.py").write_text(COUNTER)
    project.config.write_text(
        "run: {dir: runs/a, steps: 1000000}\nenv: {kind: gymnasium, target: 'env.py:Env', max_steps: 1009}\n"
        "rollout: {env_steps: 256}\nlearner: {epochs: 1}\neval: {tasks: 4, every: 0}\n"
        f"ray: {{address: '{cluster.address}', timeout: 10}}\n"
    )
    return project


def test_a_model_learns_on_two_nodes_from_shipped_files_and_survives_the_loss_of_one(project, cluster, model_folder):
    shutil.copytree(model_folder, "model")
    (project.folder / "helpers").mkdir()
    (project.folder / "helpers" / "limits.py").write_text("LOW = 100")
    (project.folder / "words.txt").write_text("beside the code")
    project.reward(ALARMED_REWARD)
    settings = ["model.name=./model", "model.lora.rank=8", "learner.lr=0.01", "run.steps=60", "ray.worker_cpus=0"]
    settings += [f"ray.address={cluster.address}", "ray.worker_resources={seat:1}"]
    seat = {"num_cpus": 0, "resources": {"seat": 1}}
    with extra_node(cluster, **seat), extra_node(cluster, **seat) as doomed:
        with rlrollout.Run(project.config, settings) as run:
            assert run.rollout(["loaded?"])[0].turns
            for name in ("reward.py", "words.txt", "helpers"):  # from here only the workers' copies exist
                shutil.move(name, f"{name}.gone")
            pids = [worker["pid"] for worker in run.progress.workers()]

            def lose_a_node(version):
                if version == 5:  # frozen first, so that groups are certain to be out on it
                    raylet = doomed.all_processes["raylet"][0].process.pid
                    (pid,) = [pid for pid in pids if psutil.Process(pid).ppid() == raylet]
                    os.kill(pid, signal.SIGSTOP)
                    frozen.append(pid)

            frozen = []
            run.on_weight_sync(lose_a_node)
            run.start()
            wait_until(lambda: any(w["pid"] in frozen and w["in_flight"] for w in run.progress.workers()))
            cluster.remove_node(doomed, allow_graceful=False)
            with suppress(ProcessLookupError):
                os.kill(frozen[0], signal.SIGKILL)
            summary = run.wait()
    steps = project.lines("metrics.jsonl")
    assert summary["status"] == "completed"
    early, late = (fmean(step["reward_mean"] for step in part) for part in (steps[:5], steps[-15:]))
    assert late > early + 0.05
    assert all(step["staleness_max"] <= 1 and (step["logprob_gap"] or 0) < 1e-4 for step in steps)
    assert sorted(worker["state"] for worker in steps[-1]["workers"]) == ["healthy", "unplaced"]
    assert all("was lost" in each["reason"] for each in project.episodes if each["status"] == "failed")
    project.assert_counts_add_up()


def test_a_dead_and_a_stalled_worker_are_replaced_with_the_current_weights(counter):
    with rlrollout.Run(counter.config) as run:
        progress = run.start().progress
        wait_until(lambda: progress.step > 3)
        dead, stalled = (worker["pid"] for worker in progress.workers())
        (counter.folder / "env.py").write_text("replacements must not see this edit")
        os.kill(dead, signal.SIGKILL)
        os.kill(stalled, signal.SIGSTOP)
        wait_until(
            lambda: [(each["state"], each["replacements"]) for each in progress.workers()] == [("healthy", 1)] * 2
        )
        wait_until(lambda step=progress.step: progress.step > step + 3)
        wait_until(lambda: not psutil.pid_exists(stalled))
    assert counter.summary["episodes"]["failed"] in (8, 16)  # one of them may have been between episodes
    assert len(progress.metrics[-1]["by_worker"]) == 2
    assert all((step["logprob_gap"] or 0) < 1e-5 and not step["env_steps_too_old"] for step in progress.metrics)
    counter.assert_counts_add_up()


def test_with_no_worker_left_the_run_saves_and_fails(counter, cluster):
    with extra_node(cluster, num_cpus=2, resources={"seat": 2}) as node:
        with rlrollout.Run(counter.config, ["ray.worker_resources={seat:1}"]) as run:
            wait_until(lambda: run.start().progress.step > 3)
            cluster.remove_node(node, allow_graceful=False)
            with pytest.raises(rlrollout.RunError, match="No worker is left"):
                run.wait(120)
    assert counter.summary["episodes"]["failed"] == 16
    assert (counter.run / "checkpoints" / f"step-{counter.summary['step']:06d}").is_dir()
    counter.assert_counts_add_up()


def test_a_cluster_that_is_absent_or_too_small_is_named(counter, cli):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = cli("train", counter.config, f"ray.address=127.0.0.1:{closed.getsockname()[1]}", "ray.timeout=0.5")
    assert result.exit_code == 1 and "nothing answered" in result.stderr
    result = cli("train", counter.config, "ray.worker_cpus=64", "ray.timeout=1")
    assert result.exit_code == 1 and "Each needs 64 CPU" in result.stderr
    assert not counter.run.exists()


@pytest.mark.parametrize("team", [["ray.learners=2"], ["ray.learners=2", "ray.shard=true"]], ids=["whole", "sharded"])
def test_two_learners_give_one_learners_gradient_and_open_its_checkpoints(project, cluster, team):
    def tensors(run, step):
        folder = project.folder / run / "checkpoints" / f"step-{step:06d}"
        return load_file(folder / "optimizer.safetensors") | load_file(folder / "model.safetensors")

    settings = ["rollout.max_staleness=0", "rollout.group_size=3", "rollout.groups_per_step=3", "eval.tasks=0"]
    settings += ["checkpoint.every=1", "learner.micro_batch_tokens=45", "learner.loss=m2po"]
    on_ray = [*settings, *team, f"ray.address={cluster.address}", "ray.workers=0", "run.dir=team"]
    rlrollout.train(project.config, [*settings, "run.dir=alone"])
    rlrollout.train(project.config, [*settings, "run.dir=team", "run.steps=1"])
    rlrollout.train(project.config, [*on_ray, "run.steps=2"], resume=True)
    rlrollout.train(project.config, [*settings, "run.dir=team"], resume=True)
    for step in (2, 3):  # Adam's means hold the gradients
        torch.testing.assert_close(tensors("team", step), tensors("alone", step), rtol=1e-3, atol=1e-6)
    alone, together = (tiny.read_lines(project.folder / run / "metrics.jsonl")[1] for run in ("alone", "team"))
    for key in ("grad_norm", "loss", "tokens_trained"):
        assert together[key] == pytest.approx(alone[key], rel=1e-3, abs=1e-6)


def test_one_key_starts_a_local_ray_on_loopback_that_a_signal_stops(project, executable):
    command = [executable, "train", "cartpole", "ray.address=local", "run.steps=100000", "run.dir=runs/a"]
    plain = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with subprocess.Popen(command, env=plain, stderr=subprocess.PIPE, text=True) as process:
        assert any("2 of 2 workers healthy" in line for line in process.stderr)
        children = psutil.Process(process.pid).children(recursive=True)
        commands, sockets = [], []
        for child in filter(psutil.Process.is_running, children):
            commands += child.cmdline()
            sockets += [each.laddr.ip for each in child.net_connections() if each.status == "LISTEN"]
        process.terminate()
        process.communicate()
    assert process.returncode == 143 and project.summary["status"] == "stopped"
    assert not any("UsageStatsHead" in word for word in commands)  # which asks cloud metadata addresses
    assert sockets and all(address.endswith("127.0.0.1") or address == "::1" for address in sockets)
    wait_until(lambda: all(not each.is_running() or each.status() == "zombie" for each in children), 30)
