"""A proxy run in this process, and the official client pointed at it."""

import textwrap
import time
from contextlib import contextmanager

import httpx
import openai

import rlrollout

JUDGE = """
import time

def judge(messages, reply, next_state):
    said = next_state["content"]
    if said == "boom":
        raise ValueError(f"cannot judge {messages[0]['content']}")
    if said == "hang":
        time.sleep(60)
    return {"good": 1, "bad": (-1, "say cat"), "meh": 0, "tip": (0, "say cat"), "nan": float("nan")}.get(said)
"""


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def configure(project, judge=JUDGE):
    (project.folder / "judge.py").write_text(textwrap.dedent(judge))
    project.use("kind: proxy, port: 0, judge: 'judge.py:judge'")


class Proxy:
    def __init__(self, run, key):
        self.run, self.url = run, run.progress.url
        self.client = openai.OpenAI(base_url=self.url, api_key=key, max_retries=0)
        self.http = httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {key}"}, trust_env=False)

    def create(self, *messages, **settings):
        return self.client.chat.completions.create(**{"model": "any-name", "messages": messages} | settings)

    def say(self, *messages, **settings):
        return self.create(*messages, **settings).choices[0].message.content

    def converse(self, prompt, feedback, **settings):
        first = self.create(user(prompt), **settings)
        self.say(user(prompt), assistant(first.choices[0].message.content.strip()), user(feedback))
        return first

    def status(self):
        return self.http.get("training").json()

    def settle(self):
        wait_for(lambda: not self.status()["waiting_for"]["judge"])
        return self.status()


@contextmanager
def serving(project, *overrides, key="none", **options):
    if "kind: proxy" not in project.config.read_text():
        configure(project)
    with rlrollout.Run("config.yaml", ["run.steps=1000", *overrides], **options) as run:
        wait_for(lambda: run.start().progress.url or (run.done and run.wait()))
        proxy = Proxy(run, key)
        with proxy.client, proxy.http:
            yield proxy
