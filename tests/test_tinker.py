"""Through the real SDK. Those that are marked use SkyRL's server."""

import asyncio
import threading
from collections import Counter
from types import SimpleNamespace

import aiohttp
import pytest
import tiny
import torch
from aiohttp import web
from test_learner import uneven_stale_groups

import rlrollout
from rlrollout.learner.losses import LOSSES

on_skyrl = pytest.mark.backends


@pytest.fixture
def relay(tinker_url):
    """Stands before the server. `faults[path]` lists the statuses that the next calls get."""

    async def forward(request):
        state.calls[path := request.path.removeprefix("/api/v1/")] += 1
        if faults := state.faults.get(path):
            return web.json_response({"detail": "the cluster is on fire"}, status=faults.pop())
        state.passed[path] += 1
        headers = {
            key: value for key, value in request.headers.items() if key.lower() not in ("host", "content-length")
        }
        async with aiohttp.request(
            request.method, tinker_url + request.path_qs, headers=headers, data=await request.read()
        ) as answer:
            return web.Response(body=await answer.read(), status=answer.status, content_type=answer.content_type)

    state, app, loop = (
        SimpleNamespace(calls=Counter(), passed=Counter(), faults={}),
        web.Application(),
        asyncio.new_event_loop(),
    )
    app.router.add_route("*", "/{path:.*}", forward)
    loop.run_until_complete((runner := web.AppRunner(app, shutdown_timeout=0.1)).setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    state.settings = ["backend=tinker", f"backend.url=http://127.0.0.1:{runner.addresses[0][1]}", "model.lora.rank=8"]
    yield state
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)


@on_skyrl
def test_passing_faults_cost_nothing_and_no_key_telemetry_or_weights_are_kept(project, relay):
    relay.faults |= {"asample": [429, 503], "forward_backward": [500], "optim_step": [503]}
    tiny.write_lines(project.folder / "shown.jsonl", [{"prompt": "say it", "completion": "cat"}])
    extras = ["warm_start={path:shown.jsonl,epochs:1,rehearse:1}", "learner.kl_coef=0.1"]
    summary = rlrollout.train(project.config, [*relay.settings, *extras])
    assert summary["episodes"]["failed"] == 0 and not any(relay.faults.values())
    assert relay.passed["optim_step"] == 1 + 3 and not relay.calls["telemetry"]
    assert project.lines("metrics.jsonl")[0]["kl"] < 1e-6  # from the model after its warm start
    files = [file for file in project.run.rglob("*") if file.is_file()]
    assert not any(b"tml-" in file.read_bytes() or file.suffix == ".safetensors" for file in files)


@on_skyrl
def test_a_step_whose_outcome_is_unknown_is_neither_repeated_nor_saved(project, relay):
    with rlrollout.Run(project.config, [*relay.settings, "checkpoint.every=1"]) as run:
        run.on_weight_sync(lambda _: relay.faults.update(optim_step=[400]))
        with pytest.raises(rlrollout.RunError, match="the cluster is on fire"):
            run.wait()
    assert relay.calls["optim_step"] == 2
    assert [each.name for each in (project.run / "checkpoints").iterdir()] == ["step-000001"]
    assert rlrollout.train(project.config, relay.settings, resume=True)["step"] == 3


@on_skyrl
def test_the_budget_stops_a_run_and_holds_across_a_resume(cli, project, relay):
    command = ["train", "config.yaml", *relay.settings, "eval.tasks=0", "run.steps=50", "--resume"]
    for budget in (2000, 3000):
        result = cli(*command, f"backend.token_budget={budget}")
        assert result.exit_code == 1 and "backend.token_budget" in result.stderr
    spent = [step["tokens_spent"] for step in project.lines("metrics.jsonl")]
    assert spent == sorted(spent) and 2000 < spent[-1] <= 3000
    assert "tinker checkpoint download" in cli("export", project.run, "out").stderr


class Recorder:
    """Stands for the service, with a plain model and the importance-sampling loss as Tinker documents it."""

    spent = 0
    start = {}  # noqa: RUF012

    def __init__(self, model):
        self.model = model

    def spend(self, tokens):
        pass

    async def ask(self, what, call):
        return call()

    def logprobs(self, datum):
        logits = self.model(torch.tensor([datum.model_input.to_ints()])).logits[0].log_softmax(-1)
        return logits[range(len(logits)), datum.loss_fn_inputs["target_tokens"].tolist()]

    def forward(self, data, loss):
        return SimpleNamespace(loss_fn_outputs=[{"logprobs": self.logprobs(datum)} for datum in data])

    def forward_backward(self, data, loss):
        assert loss == "importance_sampling"
        for datum in data:
            given = {name: torch.tensor(values.tolist()) for name, values in datum.loss_fn_inputs.items()}
            (-((self.logprobs(datum) - given["logprobs"]).exp() * given["advantages"]).sum()).backward()

    def optim_step(self, settings):
        return SimpleNamespace(metrics=None)


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_asks_tinker_for_our_own_learners_gradient(model_folder, loss):
    from rlrollout.backends.tinker_learner import TinkerLearner

    async def train():
        learner = TinkerLearner(ours._config, service)
        learner._client = service
        return await learner.train(uneven_stale_groups())

    ours, service = tiny.make_learner(model_folder, f"learner.loss={loss}"), Recorder(tiny.plain_model(model_folder))
    expected = ours.backward(ours.pack(uneven_stale_groups()))
    assert asyncio.run(train())["loss"] == pytest.approx(expected["loss"], abs=1e-5)
    theirs = torch.cat([weight.grad.flatten() for weight in service.model.parameters()])
    torch.testing.assert_close(theirs, tiny.gradient(ours), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("distill.teacher=big distill.top_k=5", "cannot train with distill.top_k"),
        ("rollout.temperature=0.7", "temperature other than 1"),
        ("ray.workers=2", "does not go with Ray"),
        ("run.steps=1", "TINKER_API_KEY"),
    ],
)
def test_what_tinker_cannot_do_is_refused_at_the_start(cli, project, monkeypatch, overrides, words):
    monkeypatch.delenv("TINKER_API_KEY", raising=False)
    result = cli("train", "config.yaml", "backend=tinker", "backend.url=http://127.0.0.1:9", *overrides.split())
    assert result.exit_code == 2 and words in result.stderr
