"""A loopback server with the routes of vLLM 0.36 that we use, written from its source. It runs a real tiny model."""

import asyncio
import threading
from collections import Counter
from copy import deepcopy
from itertools import groupby
from pathlib import Path

import tiny
import torch
from aiohttp import web
from peft import PeftModel
from safetensors.torch import load_model

# What a model's own generation settings would supply for a setting that a request leaves out
MODEL_DEFAULTS = {"temperature": 0.6, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.3, "max_tokens": 16}


def error(status, message):
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


class FakeVllm:
    def __init__(self, model, *, processed_logprobs=False, dev_mode=True, lora=True, key=None):
        self._base, self._processed, self._key = tiny.plain_model(model), processed_logprobs, key
        self.faults, self.calls, self.prompts, self.most_adapters = [], Counter(), set(), 0
        self.restart()
        app = web.Application(middlewares=[self._guard])
        app.add_routes([web.get("/v1/models", self._models), web.post("/v1/completions", self._complete)])
        routes = {"/v1/load_lora_adapter": self._load, "/v1/unload_lora_adapter": self._unload} if lora else {}
        if dev_mode:
            routes |= {"/pause": self._pause, "/resume": self._resume, "/collective_rpc": self._reload}
            routes |= {"/update_weight_version": self._label, "/reset_prefix_cache": self._flush}
            app.add_routes([web.get("/weight_info", self._weight_info)])
        app.add_routes([web.post(path, handler) for path, handler in routes.items()])
        self._loop, self._runner = asyncio.new_event_loop(), web.AppRunner(app, shutdown_timeout=0.1)
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", 0).start())
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def restart(self):
        self.model, self.version, self.adapters, self.paused = deepcopy(self._base), "default", {}, False

    def close(self):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    @web.middleware
    async def _guard(self, request, handler):
        self.calls[request.path] += 1
        if (
            self._key
            and request.path.startswith("/v1")
            and request.headers.get("Authorization") != f"Bearer {self._key}"
        ):
            return error(401, "Unauthorized")
        if self.faults and (status := self.faults.pop()):
            return error(status, "the engine is on fire")
        return await handler(request)

    async def _models(self, request):
        cards = [{"id": "tiny", "parent": None, "max_model_len": 512}]
        return web.json_response({"data": cards + [{"id": name, "parent": "tiny"} for name in self.adapters]})

    async def _complete(self, request):
        body = MODEL_DEFAULTS | await request.json()
        assert (body["top_p"], body["repetition_penalty"]) == (1, 1), "a setting was left to the model's defaults"
        if body["model"] != "tiny" and body["model"] not in self.adapters:
            return error(404, f"The model `{body['model']}` does not exist.")
        self.prompts.add(tuple(body["prompt"]))
        adapter, chance = self.adapters.get(body["model"]), torch.Generator().manual_seed(body["seed"])
        ids, logprobs, versions = [], [], []
        while len(ids) < body["max_tokens"] and not (ids and ids[-1] in body["stop_token_ids"]):
            await asyncio.sleep(0)
            while self.paused:  # noqa: ASYNC110
                await asyncio.sleep(0.002)
            with torch.no_grad():
                raw = (adapter or self.model)(torch.tensor([body["prompt"] + ids])).logits[0, -1]
            logits = raw / (body["temperature"] or 1)
            if body["top_k"] > 0:
                logits[logits < logits.topk(body["top_k"]).values[-1]] = -torch.inf
            drawn = torch.multinomial(logits.softmax(0), 1, generator=chance) if body["temperature"] else raw.argmax()
            ids.append(int(drawn))
            logprobs.append(float((logits if self._processed else raw).log_softmax(0)[ids[-1]]))
            versions.append(self.version)
        stretches = [
            (label, [place for place, _ in run]) for label, run in groupby(enumerate(versions), lambda v: v[1])
        ]
        spans = [{"version": label, "start": places[0], "end": places[-1] + 1} for label, places in stretches]
        choice = {
            "finish_reason": "stop" if ids[-1] in body["stop_token_ids"] else "length",
            "token_ids": ids if body.get("return_token_ids") else None,
            "logprobs": {"token_logprobs": logprobs} if body.get("logprobs") is not None else None,
            "weight_versions": spans if body.get("return_weight_versions") else None,
        }
        return web.json_response({"choices": [choice]})

    async def _load(self, request):
        body = await request.json()
        if body["lora_name"] in self.adapters and not body.get("load_inplace"):
            return error(400, "The lora adapter has already been loaded.")
        self.adapters[body["lora_name"]] = PeftModel.from_pretrained(deepcopy(self._base), body["lora_path"])
        self.most_adapters = max(self.most_adapters, len(self.adapters))
        return web.Response(text="Success")

    async def _unload(self, request):
        found = self.adapters.pop((await request.json())["lora_name"], None)
        return web.Response(text="Success") if found else error(404, "The lora adapter cannot be found.")

    async def _pause(self, request):
        assert request.query["mode"] == "keep", "the other modes end or refuse requests"
        self.paused = True
        return web.json_response({"status": "paused"})

    async def _resume(self, request):
        self.paused = False
        return web.json_response({"status": "resumed"})

    async def _reload(self, request):
        body = await request.json()
        assert self.paused and body["method"] == "reload_weights"
        load_model(self.model, Path(body["kwargs"]["weights_path"], "model.safetensors"))
        return web.json_response({"results": [None]})

    async def _label(self, request):
        self.version = (await request.json())["new_version"]
        return web.json_response({"success": True})

    async def _flush(self, request):
        return web.json_response({"success": True})

    async def _weight_info(self, request):
        return web.json_response({"weight_version": self.version})
