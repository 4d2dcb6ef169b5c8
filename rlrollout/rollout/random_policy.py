"""A language model's random actions: replies of evenly drawn tokens."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from rlrollout.model.chat import Chat
from rlrollout.types import Completion, Request


@dataclass
class RandomPolicy:
    chat: Chat
    version: int

    async def generate(self, request: Request) -> Completion:
        vocabulary = len(self.chat.tokenizer)
        ids = np.random.default_rng(request.seed).integers(vocabulary, size=request.max_new_tokens).tolist()
        stop = next((place for place, token in enumerate(ids) if token in self.chat.stop_ids), None)
        ids = ids if stop is None else ids[: stop + 1]
        return Completion(ids, [-math.log(vocabulary)] * len(ids), [self.version] * len(ids), stop is None)

    def end(self, conversation: Hashable) -> None:
        pass
