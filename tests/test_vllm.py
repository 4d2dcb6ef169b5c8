import pytest
import tiny

import rlrollout

LORA = [pytest.param([], id="whole"), pytest.param(["model.lora.rank=4"], id="lora")]


def on(*servers):
    return ["backend.kind=vllm", f"backend.url=[{','.join(repr(server.url) for server in servers)}]"]


@pytest.mark.parametrize("lora", LORA)
def test_servers_share_groups_and_survive_errors_and_a_restart_with_old_weights(project, fake_vllm, caplog, lora):
    def trouble(version):
        if version == 2:
            one.restart()
        if version == 4:
            other.faults += [503, 429, None, 500]

    one, other = fake_vllm(), fake_vllm()
    settings = ["run.steps=6", "learner.lr=0.02", "rollout.max_staleness=0", "eval.tasks=0", *lora]
    with rlrollout.Run(project.config, [*on(one, other), *settings]) as run:
        run.on_weight_sync(trouble)
        summary = run.wait()
    assert summary["episodes"]["failed"] == 0 and not other.faults and caplog.text.count("has lost the run's") == 1
    assert max(step["logprob_gap"] for step in project.lines("metrics.jsonl")) < 1e-4
    assert len(one.prompts & other.prompts) == 1 < min(len(one.prompts), len(other.prompts))  # only the probe's
    assert other.most_adapters <= 2 and not other.adapters and not one.paused
    assert bool(other.calls["/reset_prefix_cache"]) != bool(lora)


def test_a_lasting_failure_saves_and_gives_the_servers_message(project, fake_vllm):
    server = fake_vllm()
    with rlrollout.Run(project.config, [*on(server), "backend.retry_seconds=0.3", "rollout.max_staleness=0"]) as run:
        run.on_weight_sync(lambda _: server.faults.extend([500] * 9999))
        with pytest.raises(rlrollout.RunError, match="the engine is on fire"):
            run.wait()
    assert (project.run / "checkpoints" / "step-000001").is_dir()
    project.assert_counts_add_up()


@pytest.mark.parametrize(
    ("server", "overrides", "words"),
    [
        ({}, ["rollout.temperature=0.95"], "--logprobs-mode processed_logprobs"),
        ({"dev_mode": False}, [], "VLLM_SERVER_DEV_MODE=1"),
        ({"lora": False}, ["model.lora.rank=4"], "--enable-lora"),
        ({"key": "secret"}, [], "backend.key_variable"),
        ({"model": "other"}, ["model.lora.rank=4"], "Serve the model that model.name names"),
    ],
)
def test_a_server_that_is_set_up_wrongly_is_told_its_flag(cli, project, fake_vllm, server, overrides, words):
    if "model" in server:
        server = {"model": tiny.save_model(project.folder / "other", initializer_range=0.5)}
    result = cli("train", "config.yaml", *on(fake_vllm(**server)), *overrides)
    assert result.exit_code == 1 and words in result.stderr and not project.run.exists()


def test_another_temperature_and_a_key_work_and_the_key_is_not_written(project, fake_vllm, monkeypatch):
    monkeypatch.setenv("OUR_KEY", "very-secret")
    server = fake_vllm(processed_logprobs=True, key="very-secret")
    rlrollout.train(project.config, [*on(server), "backend.key_variable=OUR_KEY", "rollout.temperature=0.7"])
    assert project.lines("metrics.jsonl")[0]["logprob_gap"] < 1e-4
    assert not any(b"very-secret" in file.read_bytes() for file in project.run.rglob("*") if file.is_file())
