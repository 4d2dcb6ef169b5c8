"""Each method of the `proxy` experiment, scored through a stock client on prompts that its user never sent."""

import asyncio
import runpy
import shutil

from openai import AsyncOpenAI

from benchmarks.harness import RLROLLOUT, ROOT, free_port, listening, measure, read_lines, report

METHODS = {
    "rl": ["env.method=rl"],
    "opd": ["env.method=opd"],
    "opd, top 50": ["env.method=opd", "distill.top_k=50"],
    "combine": ["env.method=combine"],
}
USER = runpy.run_path(ROOT / "experiments" / "scripted" / "user.py")


async def ask_all(url):
    prompts = [row["prompt"] for row in read_lines(ROOT / "experiments" / "data" / "questions.jsonl")]
    async with AsyncOpenAI(base_url=url, api_key="none") as client:
        create = client.chat.completions.create
        answers = await asyncio.gather(*(create(model="m", messages=[{"role": "user", "content": p}]) for p in prompts))
    return sum(USER["likes"](answer.choices[0].message.content) for answer in answers) / len(answers)


def liked_share(scratch, *overrides):
    settings = ["env.client=null", "eval.tasks=0", "run.dir=served", f"env.port={(port := free_port())}", *overrides]
    with listening([RLROLLOUT, "train", "proxy", *settings], port, scratch) as url:
        share = asyncio.run(ask_all(url))
    shutil.rmtree(scratch / "served")
    return share


def run(scratch, methods=METHODS):
    before = liked_share(scratch)
    for method in methods:
        settings = [*METHODS[method], "env.port=0", "run.dir=run"]
        seconds = measure([RLROLLOUT, "train", "proxy", *settings], scratch).seconds
        after = liked_share(scratch, "model.name=./run")
        shutil.rmtree(scratch / "run")
        met = after - before >= 0.3 and seconds <= 600
        yield report(method, f"{before:.0%} to {after:.0%} in {seconds:.0f} s", "30 points up in 600 s", met)
