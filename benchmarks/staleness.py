"""How much asynchrony gains when environments are slow and uneven."""

import shutil

from benchmarks.harness import RLROLLOUT, measure, read_lines, report, save_tiny_model

ENVIRONMENT = """
import math, random, time

class Env:
    def reset(self):
        self.turns = 0
        return "Begin."

    def step(self, reply):
        time.sleep(random.lognormvariate(math.log(0.4) - 0.5, 1))  # a mean of 0.4 s
        self.turns += 1
        return "Go on.", random.random(), self.turns == 3
"""


def run(scratch):
    (scratch / "env.py").write_text(ENVIRONMENT)
    (scratch / "config.yaml").write_text(
        f"model: {{name: {save_tiny_model(scratch / 'model')}}}\nenv: {{target: 'env.py:Env'}}\n"
        "rollout: {max_new_tokens: 8}\neval: {tasks: 0}\ncheckpoint: {every: 0}\nrun: {dir: run}"
    )
    rates = {}
    for bound, steps in ((0, 20), (4, 60)):
        measure([RLROLLOUT, "train", "config.yaml", f"rollout.max_staleness={bound}", f"run.steps={steps}"], scratch)
        metrics = read_lines(scratch / "run" / "metrics.jsonl")
        shutil.rmtree(scratch / "run")
        rates[bound], oldest = (
            steps / sum(step["step_seconds"] for step in metrics),
            max(s["staleness_max"] for s in metrics),
        )
        figures = f"{rates[bound]:.2f} steps/s, greatest staleness {oldest}"
        yield report(f"max_staleness {bound}", figures, "within the bound", oldest <= bound)
    yield report("ratio", f"{rates[4] / rates[0]:.1f}x", "2.5x", rates[4] >= 2.5 * rates[0])
