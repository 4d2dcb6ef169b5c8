"""The endpoint's speed: beside its own sampler, beside `transformers serve`, and to a first token."""

import asyncio
import random
import re
import time
from contextlib import AsyncExitStack
from statistics import median

import aiohttp
from openai import AsyncOpenAI

from benchmarks.harness import KEEP_FREED_MEMORY, RLROLLOUT, free_port, listening, report
from benchmarks.workloads import WORDS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLIENTS, TOKENS, ROUNDS = 16, 48, 3
PAGED = ["--continuous-batching", "--cb-max-batch-tokens", 1024]
PEER_SETTINGS = {
    "plain": [],
    "continuous": [*PAGED, "--cb-block-size", 128, "--cb-num-blocks", 64],
    "continuous, 16-token pages": [*PAGED, "--cb-block-size", 16, "--cb-num-blocks", 256],
}
chance = random.Random(0)


def story():
    """No two are alike, so no side gains from a cache."""
    return [{"role": "user", "content": f"{' '.join(chance.sample(WORDS.split(), 8))}. Tell a long story with these."}]


async def through_endpoint(url, stream=False):
    """Tokens a second. The client shares the cores, so it only collects bytes until a reply is complete."""

    async def ask(session):
        options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        request = {"model": MODEL, "messages": story(), "max_tokens": TOKENS, "temperature": 1.0, **options}
        async with session.post(f"{url}/chat/completions", json=request) as response:
            return int(re.findall(r'"completion_tokens": ?(\d+)', await response.text())[-1])

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        began = time.perf_counter()
        tokens = await asyncio.gather(*(ask(session) for _ in range(CLIENTS)))
        return sum(tokens) / (time.perf_counter() - began)


async def first_token(url, feed):
    """The median wait of a lone client. With `feed`, the learner is at work on other replies throughout."""
    waits = []
    async with AsyncOpenAI(base_url=url, api_key="none") as client:
        create = client.chat.completions.create
        if feed:
            await client.post("/training/pause", cast_to=object)
            for answer in await asyncio.gather(
                *(create(model=MODEL, messages=story(), max_tokens=TOKENS) for _ in range(32))
            ):
                await client.post("/feedback", cast_to=object, body={"id": answer.id, "score": chance.choice([-1, 1])})
            await client.post("/training/resume", cast_to=object)
        while len(waits) < 15 and not (feed and (await client.get("/training", cast_to=object))["step"] == 8):
            began = time.perf_counter()
            async with await create(model=MODEL, messages=story(), max_tokens=TOKENS, stream=True) as stream:
                async for chunk in stream:
                    if chunk.choices[0].delta.content:
                        break
            waits.append(time.perf_counter() - began)
            await asyncio.sleep(0.2)
    return median(waits)


async def beside_the_sampler(url):
    """Tokens a second of the bare sampler, of whole replies and of streams, in rounds that take turns."""
    from rlrollout import load_config
    from rlrollout.model.allocator import reuse_freed_memory

    reuse_freed_memory()
    from rlrollout.model.chat import Chat
    from rlrollout.orchestrator.placement import place_sampler
    from rlrollout.types import Request

    config = load_config("proxy")
    chat, rounds = Chat(config.model), []
    async with AsyncExitStack() as stack:
        sampler = await place_sampler(config, chat, 0, stack)
        for _ in range(1 + ROUNDS):
            requests = [Request(chat.encode_prompt(story()), TOKENS, 1.0, (number,)) for number in range(CLIENTS)]
            began = time.perf_counter()
            replies = await asyncio.gather(*map(sampler.generate, requests))
            bare = sum(len(reply.ids) for reply in replies) / (time.perf_counter() - began)
            rounds.append((bare, await through_endpoint(url), await through_endpoint(url, stream=True)))
    return [median(speeds) for speeds in zip(*rounds[1:], strict=True)]


def beside_the_peer(url, scratch, options):
    """Our speed and the peer's, in rounds that take turns, after one in which the peer warms up."""
    import torch

    dtype = "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
    command = [RLROLLOUT.with_name("transformers"), "serve", MODEL, "--device", "cpu", "--dtype", dtype, *options]
    (folder := scratch / "peer").mkdir(exist_ok=True)
    warm_up, timed = (1, 2 * ROUNDS - 1) if options else (0, 1)  # without batching, it is slow and far behind
    command += ["--host", "127.0.0.1", "--port", port := free_port()]
    with listening(command, port, folder, KEEP_FREED_MEMORY) as peer:
        rounds = [[asyncio.run(through_endpoint(each)) for each in (url, peer)] for _ in range(warm_up + timed)]
    return [median(speeds) for speeds in zip(*rounds[warm_up:], strict=True)]


def run(scratch):
    (scratch / "serve.yaml").write_text(f"model: {{name: {MODEL}}}\nenv: {{kind: proxy, judge: null}}")
    with listening([RLROLLOUT, "train", "serve.yaml", f"env.port={(port := free_port())}"], port, scratch) as url:
        bare, whole, streamed = asyncio.run(beside_the_sampler(url))
        report("the sampler alone", f"{bare:.0f} tokens/s")
        for label, speed in (("whole replies", whole), ("streams", streamed)):
            figures = f"{speed:.0f} tokens/s, {bare / speed - 1:+.1%} in time"
            yield report(label, figures, "under 10%", bare / speed < 1.1)
        for label, options in PEER_SETTINGS.items():
            own, peer = beside_the_peer(url, scratch, options)
            figures = f"{label}: {peer:.0f} tokens/s, and ours {own:.0f}: {own / peer:.2f}x"
            yield report("transformers serve", figures, "2x", own >= 2 * peer)
        idle, learning = (asyncio.run(first_token(url, feed)) for feed in (False, True))
    report("first token", f"{idle:.2f} s idle, {learning:.2f} s while learning")
