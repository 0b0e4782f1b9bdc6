"""torch's fused attention kernels, called directly, since its public function hides the log-sum-exp.

Tensors are tokens × heads × head size, and the log-sum-exp is tokens × heads.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

aten = torch.ops.aten


class Part(NamedTuple):
    query: Tensor
    key: Tensor
    """It may have fewer heads than `query`."""
    value: Tensor
    causal: bool
    """For queries and keys of the same tokens."""
    scale: float


class Kernel(Protocol):
    def forward(self, part: Part) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp."""

    def backward(self, part: Part, output: Tensor, lse: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
        """The gradients of the queries, the keys and the values."""


def kernel_for(query: Tensor) -> Kernel:
    if not query.is_cuda:
        return _Cpu()
    return _Efficient() if query.dtype == torch.float32 else _Flash()


class _Cpu:
    def forward(self, part: Part) -> tuple[Tensor, Tensor]:
        run = aten._scaled_dot_product_flash_attention_for_cpu
        output, lse = run(*_grouped(part), 0.0, part.causal, scale=part.scale)
        return _ungrouped(output), _ungrouped(lse)

    def backward(self, part: Part, output: Tensor, lse: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
        *inputs, output, lse, gradient = _grouped(part, output, lse, gradient)
        run = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return _summed(*run(gradient, *inputs, output, lse, 0.0, part.causal, scale=part.scale))


class _Efficient:
    """CUDA's only fused kernel for fp32. It pads the log-sum-exp to a multiple of 32 tokens."""

    def forward(self, part: Part) -> tuple[Tensor, Tensor]:
        run = aten._scaled_dot_product_efficient_attention
        output, lse, *_ = run(*_grouped(part), None, True, 0.0, part.causal, scale=part.scale)
        return _ungrouped(output), _ungrouped(lse[..., : len(part.query)])

    def backward(self, part: Part, output: Tensor, lse: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
        *inputs, output, lse, gradient = _grouped(part, output, lse, gradient)
        lse, seed = pad(lse, (0, -len(part.query) % 32), value=torch.inf).contiguous(), torch.tensor(0)
        run, wanted = aten._scaled_dot_product_efficient_attention_backward, [True, True, True, False]
        found = run(
            gradient, *inputs, None, output, lse, seed, seed, 0.0, wanted, part.causal, scale=part.scale
        )
        return _summed(*found[:3])


class _Flash:
    def forward(self, part: Part) -> tuple[Tensor, Tensor]:
        inputs, sizes = (each[None] for each in part[:3]), (None, None, len(part.query), len(part.key))
        output, lse, *_ = aten._flash_attention_forward(
            *inputs, *sizes, 0.0, part.causal, False, scale=part.scale
        )
        return output[0], lse[0].T

    def backward(self, part: Part, output: Tensor, lse: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
        tensors = (each[None] for each in (gradient, *part[:3], output, lse.T.contiguous()))
        sizes, seed = (None, None, len(part.query), len(part.key)), lse.new_empty(2, dtype=torch.uint64)
        found = aten._flash_attention_backward(
            *tensors, *sizes, 0.0, part.causal, seed, seed, scale=part.scale
        )
        return tuple(each[0] for each in found)


def _grouped(part: Part, *more: Tensor) -> list[Tensor]:
    """Views that are key heads × the query heads of each × tokens. A key head is repeated, but not copied."""
    groups, heads = part.key.shape[1], part.query.shape[1]
    views = (each.unflatten(1, (groups, -1)).movedim(0, 2) for each in (*part[:3], *more))
    return [each.expand(-1, heads // groups, *each.shape[2:]) for each in views]


def _ungrouped(tensor: Tensor) -> Tensor:
    return tensor.movedim(2, 0).flatten(1, 2)


def _summed(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    return _ungrouped(query), key.sum(1).transpose(0, 1), value.sum(1).transpose(0, 1)
