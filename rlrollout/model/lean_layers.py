"""Drop-in versions of common layers, with the same results in fewer passes over memory."""

import inspect
from functools import cache, lru_cache
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from rlrollout.model import kernels
from rlrollout.model.products import Products

_PLAIN_NORMS = {f"{family}RMSNorm" for family in ("Llama", "Mistral", "Olmo2", "Phi3", "Qwen2", "Qwen3", "SmolLM3")}
_GATED_MLPS = {f"{family}MLP" for family in ("Llama", "Mistral", "Olmo2", "Qwen2", "Qwen3", "SmolLM3")}
_PLAIN_ROTARY = {f"{family}Attention" for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3")}


def _by_weight(product: Products, weight: Tensor, upstream: Tensor, inputs: Tensor) -> Tensor | None:
    """A linear layer's gradient. Where the weight has one already, this adds to it, and leaves autograd nothing."""
    operands = upstream.flatten(0, -2).T, inputs.flatten(0, -2).T
    if weight.grad is None:
        return product(*operands)
    product.add(weight.grad, *operands)
    return None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, product: Products) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        ctx.product = product
        return product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), needs, upstream = ctx.saved_tensors, ctx.needs_input_grad, gradients[0]
        return (
            ctx.product(upstream, weight.T) if needs[0] else None,
            _by_weight(ctx.product, weight, upstream, inputs) if needs[1] else None,
            upstream.flatten(0, -2).sum(0) if needs[2] else None,
            None,
        )


def _normalise(inputs: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    wide = inputs.float()
    length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
    scale = torch.full_like(length, epsilon).addcmul_(length, length, value=1 / inputs.shape[-1]).rsqrt_()
    return (wide * scale).to(inputs.dtype).mul_(weight), scale


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        outputs, scale = _normalise(inputs, weight, epsilon)
        ctx.save_for_backward(inputs, weight, scale)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        # LayerNorm's fused kernel, told that the mean is 0. It still takes off the mean's share, which we put back.
        (inputs, weight, scale), upstream = ctx.saved_tensors, gradients[0].contiguous()
        wide, wanted = weight.float(), [True, ctx.needs_input_grad[1], False]
        by_input, by_weight, _ = torch.ops.aten.native_layer_norm_backward(
            upstream, inputs.contiguous(), weight.shape, torch.zeros_like(scale), scale, wide, None, wanted
        )
        mean_share = (upstream * weight).sum(-1, keepdim=True) * scale / len(weight)
        return by_input.add_(mean_share.to(by_input.dtype)), by_weight.to(weight.dtype) if wanted[1] else None, None


def _gated(gate: Tensor, up: Tensor, *, overwrite: bool = False) -> Tensor:
    if kernels.available(gate.device):
        from rlrollout.model.kernels.gate import forward

        return forward(gate, up)
    return nn.functional.silu(gate, inplace=overwrite).mul_(up)


def _gated_and_gradients(gate: Tensor, up: Tensor, upstream: Tensor, wanted: bool) -> tuple[Any, Tensor, Tensor]:
    """The first is there only if `wanted`."""
    if kernels.available(gate.device):
        from rlrollout.model.kernels.gate import backward

        return backward(gate, up, upstream)
    by_gate, activated = torch.ops.aten.silu_backward(upstream * up, gate), nn.functional.silu(gate)
    return activated * up if wanted else None, by_gate, activated.mul_(upstream)


class _SiluGate(torch.autograd.Function):
    """silu(gate) * up, and then times `down` if given. Of the four widest activations it keeps two."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, down: Tensor | None, product: Products) -> Tensor:
        ctx.save_for_backward(gate, up, down)
        ctx.product = product
        return _gated(gate, up) if down is None else product(_gated(gate, up), down)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gate, up, down), upstream, trains_down = ctx.saved_tensors, gradients[0], ctx.needs_input_grad[2]
        by_gated = upstream if down is None else ctx.product(upstream, down.T)
        gated, by_gate, by_up = _gated_and_gradients(gate, up, by_gated, trains_down)
        return by_gate, by_up, _by_weight(ctx.product, down, upstream, gated) if trains_down else None, None


def linear_forward(layer: Any, inputs: Tensor) -> Any:
    operands = inputs, layer.weight, layer.bias
    return _Linear.apply(*operands, layer.product) if torch.is_grad_enabled() else layer.product(*operands)


def norm_forward(layer: Any, inputs: Tensor) -> Any:
    if inputs.is_cuda:
        return rms_norm(inputs, layer.weight.shape, layer.weight, layer.variance_epsilon)
    if torch.is_grad_enabled():
        return _RmsNorm.apply(inputs, layer.weight, layer.variance_epsilon)
    return _normalise(inputs, layer.weight, layer.variance_epsilon)[0]


def mlp_forward(layer: Any, inputs: Tensor) -> Any:
    gate, up, down = layer.gate_proj(inputs), layer.up_proj(inputs), layer.down_proj
    if not torch.is_grad_enabled():
        return down(_gated(gate, up, overwrite=True))
    plain = type(down) is nn.Linear and down.bias is None
    outputs = _SiluGate.apply(gate, up, down.weight if plain else None, layer.product)
    return outputs if plain else down(outputs)


@lru_cache(1)
def _halves(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Every layer is given the same two."""
    cos, sin = (each.view(1, 1, -1, 2, each.shape[-1] // 2) for each in (cos, sin))
    return cos, torch.cat([-sin[..., :1, :], sin[..., 1:, :]], -2)


def apply_rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
    if kernels.available(query.device):
        from rlrollout.model.kernels.rotary import Rotary

        return Rotary.apply(query, key, cos, sin)
    cos, sin = _halves(cos, sin)
    halves = (each.view(*each.shape[:-1], 2, -1) for each in (query, key))
    return [(each * cos).addcmul_(each.flip(-2), sin).flatten(-2) for each in halves]


@cache
def _with_lean_rotary(forward: Any) -> Any:
    """The same code with one name bound afresh, so that other models in this process are left alone."""
    forward = inspect.unwrap(forward)
    names = forward.__globals__ | {"apply_rotary_pos_emb": apply_rotary}
    return FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)


def use_lean_layers(module: Any, product: Products) -> None:
    for layer in module.modules():
        kind = type(layer).__name__
        if kind in _PLAIN_NORMS:
            layer.forward = MethodType(norm_forward, layer)
        elif kind in _GATED_MLPS and module.config.hidden_act == "silu":
            layer.forward, layer.product = MethodType(mlp_forward, layer), product
        elif kind in _PLAIN_ROTARY:
            layer.forward = MethodType(_with_lean_rotary(type(layer).forward), layer)
        elif isinstance(layer, nn.Embedding) and layer.weight.is_cpu:
            layer.sparse = True  # or each pass would fill and add a gradient as large as the table
        elif type(layer) is nn.Linear and layer.weight.is_cpu:
            layer.forward, layer.product = MethodType(linear_forward, layer), product  # type: ignore[method-assign, assignment]
