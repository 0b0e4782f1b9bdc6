"""Attention over a pack, from fused kernels alone: no mask is built, and no key is copied.

A kernel gives, for some queries and some of their keys, the output and the log of the softmax's
denominator. Those merge exactly into the result for all of the keys. Given that result, the backward kernel
gives each part's exact share of the gradient.

Letters in names: t tokens, h heads, d head size.
"""

from typing import Any

import torch
from torch import Tensor

from mhrl.training.kernels import Part, kernel_for
from mhrl.training.packing import Pack


class TreeAttention:
    """The `attend` of one pack. With `remember`, a layer that is run again finds its attention done."""

    def __init__(self, pack: Pack, remember: bool) -> None:
        self._pack, self._remember = pack, remember
        self._results: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(
        self, layer: int, query_htd: Tensor, key_htd: Tensor, value_htd: Tensor, scale: float
    ) -> Tensor:
        inputs = [each.transpose(0, 1).contiguous() for each in (query_htd, key_htd, value_htd)]
        result = self._results.get(layer) or _forward(self._pack, *inputs, scale=scale)
        if self._remember and torch.is_grad_enabled():
            self._results[layer] = result
        output_thd: Tensor = _Differentiable.apply(*inputs, *result, self._pack, scale)
        return output_thd.transpose(0, 1)


@torch.no_grad()
def _forward(pack: Pack, *inputs: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    query_thd, key_thd, value_thd = inputs
    kernel = kernel_for(query_thd)
    output_thd = query_thd.new_empty(query_thd.shape, dtype=torch.float32)
    lse_th = output_thd.new_empty(query_thd.shape[:2])
    for own in pack.branches:
        output_thd[own], lse_th[own] = kernel.forward(
            Part(query_thd[own], key_thd[own], value_thd[own], True, scale)
        )
    for queries, keys in pack.blocks:
        part = Part(query_thd[queries], key_thd[keys], value_thd[keys], False, scale)
        part_thd, part_th = kernel.forward(part)
        so_far_th = lse_th[queries]
        output_thd[queries].lerp_(part_thd.float(), (part_th - so_far_th).sigmoid_()[..., None])
        torch.logaddexp(so_far_th, part_th, out=so_far_th)
    return output_thd.to(query_thd.dtype), lse_th


class _Differentiable(torch.autograd.Function):
    """Takes the queries, keys and values, then what `_forward` made of them, the pack and the scale."""

    @staticmethod
    def forward(context: Any, *arguments: Any) -> Tensor:
        *tensors, context.pack, context.scale = arguments
        context.save_for_backward(*tensors)
        output_thd: Tensor = tensors[3]
        return output_thd.detach()

    @staticmethod
    def backward(context: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        query_thd, key_thd, value_thd, output_thd, lse_th = context.saved_tensors
        kernel, gradient_thd = kernel_for(query_thd), incoming[0].contiguous()

        def shares(queries: slice, keys: slice, causal: bool) -> tuple[Tensor, ...]:
            part = Part(query_thd[queries], key_thd[keys], value_thd[keys], causal, context.scale)
            return kernel.backward(part, output_thd[queries], lse_th[queries], gradient_thd[queries])

        sums = [torch.empty_like(each, dtype=torch.float32) for each in (query_thd, key_thd, value_thd)]
        for own in context.pack.branches:
            for total, share in zip(sums, shares(own, own, True), strict=True):
                total[own] = share
        for queries, keys in context.pack.blocks:
            for total, where, share in zip(
                sums, (queries, keys, keys), shares(queries, keys, False), strict=True
            ):
                total[where].add_(share)
        return *(total.to(query_thd.dtype) for total in sums), None, None, None, None
