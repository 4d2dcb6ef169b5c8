"""One decode step at a time: choose tokens to compute, run the model, draw the next tokens."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import chain

import torch
from torch import Tensor

from rlrollout.config.schema import SamplerConfig
from rlrollout.errors import RunError
from rlrollout.model import pair_attention
from rlrollout.model.allocator import is_huge
from rlrollout.model.attention import AnyLayout
from rlrollout.model.device import free_bytes
from rlrollout.model.layout import Layout
from rlrollout.model.network import Network
from rlrollout.model.prefix_tree import Span, cut
from rlrollout.model.source import key_value_numbers
from rlrollout.sampler.burst import Burst
from rlrollout.sampler.drawing import Draws, draw
from rlrollout.sampler.graphs import CudaRecorder, DecodeGraphs
from rlrollout.sampler.key_values import KeyValuePool
from rlrollout.sampler.packed_linear import join_linear_layers, pack_linear_layers
from rlrollout.sampler.prefix_cache import PrefixCache
from rlrollout.sampler.scheduler import Scheduler, Sequence, decode_tiles
from rlrollout.sampler.twins import SharedStep, share_rows

_TILES_PER_PASS = 16
_CACHE_SHARE_OF_FREE_MEMORY = 0.25


class Engine:
    """Owns `network`, and changes its layers. Call it from one thread."""

    def __init__(self, network: Network, config: SamplerConfig, stop_ids: frozenset[int], version: int = 0) -> None:
        self.version = version
        self._network = network
        module = network.module
        affordable = free_bytes(network.device) * _CACHE_SHARE_OF_FREE_MEMORY
        bytes_per_token = key_value_numbers(module.config) * network.head.weight.itemsize
        capacity = config.cache_tokens or int(affordable / bytes_per_token)
        self.scheduler = Scheduler(PrefixCache(capacity), config.max_batch, stop_ids)
        self._pool = KeyValuePool(capacity + 1)
        # A tied output layer goes by the embedding's name, and must change with it.
        first_names = {id(weight): name for name, weight in module.named_parameters()}
        self._source_names = {
            name: first_names[id(weight)] for name, weight in module.named_parameters(remove_duplicate=False)
        }
        self._packed = {
            product: [self._source_names.pop(name) for name in names]
            for names, product in pack_linear_layers(module, network.product).items()
        }
        if on_cuda := network.device.type == "cuda":
            join_linear_layers(module)
        # A stream of its own lets decoding overlap the learner's work.
        self._stream = torch.cuda.Stream(network.device, priority=-1) if on_cuda else None
        self._wait_for_other_work()
        self.graphs = DecodeGraphs(self._next_tokens, CudaRecorder) if on_cuda and config.cuda_graphs else None

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, Tensor], version: int) -> None:
        assert weights.keys() <= {*self._source_names, *chain.from_iterable(self._packed.values())}
        self._wait_for_other_work()
        with self._own_stream():
            for product, sources in self._packed.items():
                if sources[0] in weights:
                    product.load([weights[source] for source in sources])
            for name, source in self._source_names.items():
                if source in weights and (own := self._network.module.get_parameter(name)).numel():
                    own.copy_(weights[source])  # in place, where CUDA graphs look for it
                elif source in weights:
                    own.data = weights[source].clone()
        if self._stream:
            self._stream.synchronize()
        self.version = version
        self.scheduler.cache.retire()

    def release_weights(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Frees them and an unused cache, on a CPU, until `load_weights`, which must come before the next step.

        The huge ones are returned instead, for the caller to overwrite.
        """
        wanted, cache, lent = set(names), self.scheduler.cache, {}
        cache.retire()
        if cache.free == cache.capacity:
            self._pool = KeyValuePool(cache.capacity + 1)
        for product, sources in self._packed.items():
            if sources[0] in wanted:
                product.release()
        for name, source in self._source_names.items():
            if source not in wanted:
                continue
            if is_huge(own := self._network.module.get_parameter(name)):
                lent[source] = own.data
            else:
                own.data = torch.empty(0)
        return lent

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        """Gives running sequences one more token, or a few with CUDA graphs, and returns those that ended."""
        try:
            with self._own_stream():
                return self._step()
        except torch.OutOfMemoryError:
            raise RunError("The sampler is out of memory. Lower sampler.cache_tokens or sampler.max_batch.") from None

    def _own_stream(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def _wait_for_other_work(self) -> None:
        if self._stream:
            self._stream.wait_stream(torch.cuda.default_stream(self._network.device))

    def _logits(self, layout: AnyLayout, last_rows: int) -> Tensor:
        raw: Tensor = self._network.head(self._network.hidden_states(layout, self._pool)[-last_rows:])
        return raw

    def _next_tokens(self, layout: Layout, draws: Draws) -> tuple[Tensor, Tensor]:
        return draw(self._logits(layout, len(draws.settings)), self._network.softcap, draws)

    def _shared_step(self, step: SharedStep, prompt_tiles: list[list[Span]]) -> tuple[Tensor, Tensor]:
        device, tiles = self._network.device, prompt_tiles + decode_tiles(step.computed)
        in_pairs = pair_attention.serves(self._network.module, spans := [*chain(*tiles)])
        layout = pair_attention.PairLayout(spans) if in_pairs else Layout(tiles, device)
        logits = self._logits(layout, len(step.computed))
        if step.copies:
            self._pool.copy(*torch.tensor(step.copies, device=device).T)
            logits = logits.index_select(0, torch.tensor(step.rows, device=device))
        tokens, figures = draw(logits, self._network.softcap, Draws.of(step.sequences, device))
        return tokens[None], figures[None]

    def _step(self) -> list[Sequence]:
        scheduler, network = self.scheduler, self._network
        prompt_tiles = cut(scheduler.admit(), network.tile_tokens)
        if not (sequences := scheduler.running):
            return []
        spare_slot = scheduler.cache.extent  # the first that no sequence has
        if self._pool.reserve(spare_slot + 1) and self.graphs is not None:
            self.graphs.forget()
        graphs = self.graphs if self.graphs is not None and self.graphs.working else None
        # Without graphs, the last of the prompts go in the same pass as the decode step.
        while len(prompt_tiles) > (_TILES_PER_PASS if graphs is None else 0):
            count = max(_TILES_PER_PASS, network.trunk(prompt_tiles))
            network.hidden_states(network.lay_out(prompt_tiles[:count]), self._pool)
            del prompt_tiles[:count]
        if graphs is None:
            step = share_rows(sequences)
            sequences, drawn = step.sequences, self._shared_step(step, prompt_tiles)
        else:
            drawn = graphs.run(Burst(sequences, network.device, spare_slot))
        tokens, figures = (each.cpu().transpose(0, 1)[: len(sequences)] for each in drawn)
        if not figures[..., 0].isfinite().all():
            raise RunError("The model's output is not finite. If training led here, lower learner.lr.")
        return scheduler.record(sequences, tokens.tolist(), figures.numpy(), self.version)
