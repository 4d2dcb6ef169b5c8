"""The keys for outside engines."""

from typing import Literal, Self

from pydantic import model_validator

from rlrollout.config.environments import Names, is_url
from rlrollout.config.section import Name, Positive, PositiveCount, Section

_OWN_KEYS = {
    "local": set(),
    "vllm": {"url", "model", "key_variable", "weights_dir", "max_gap", "timeout", "retry_seconds"},
    "tinker": {"url", "model", "token_budget", "timeout"},
}


class BackendConfig(Section):
    kind: Literal["local", "vllm", "tinker"] = "local"
    """The second samples on vLLM and learns here. The third does both on Tinker."""
    url: Names | None = None
    """vLLM: one server or several. Tinker: by default `TINKER_BASE_URL`, or else the service."""
    model: Name | None = None
    """What the engine calls the model. By default the one that vLLM serves, or for Tinker `model.name`."""
    timeout: Positive = 600.0
    """Seconds for one call."""
    retry_seconds: Positive = 120.0
    """vLLM: for how long a server that is away or answers 429 or 5xx is tried again."""
    key_variable: Name | None = None
    """vLLM: the environment variable that holds its `--api-key`."""
    weights_dir: Name | None = None
    """vLLM: a folder that every server can read under the same path. By default a private temporary one."""
    max_gap: Positive = 0.15
    """vLLM: the mean difference from the learner's log-probs that ends the run."""
    token_budget: PositiveCount = 20_000_000
    """Tinker: the most tokens that a run may have read, sampled or trained on."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for key in self.model_dump(exclude_defaults=True).keys() - {"kind", *_OWN_KEYS[self.kind]}:
            raise ValueError(f"backend.{key} has no effect with backend.kind {self.kind}")
        urls = self.url or []
        if not all(map(is_url, urls)) or any("@" in url or "?" in url for url in urls):
            raise ValueError("backend.url is an http(s) URL. It is written to the run folder, so it may hold no login")
        if (self.kind == "vllm" and not urls) or (self.kind == "tinker" and urls[1:]):
            raise ValueError("backend.url takes one or more servers for vllm, and at most one for tinker")
        return self
