"""Continuous batching: each step runs the next tokens of every live sequence through the model at once.

The tokens of a step lie in one row, decoding sequences first. Attention stores their keys and values in
the cache before it reads any, so a sequence can use a prefix that another computes in the same step.
"""

from collections import deque
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from mhrl.engines.blocks import BLOCK, BlockPool
from mhrl.engines.sequences import Sampler, Sequence, sample

_STEP_TOKENS = 1024
_CPU_CACHE_BYTES = 512 << 20


class Batcher(Sampler):
    def __init__(self, model: PreTrainedModel, stop_ids: frozenset[int]) -> None:
        super().__init__(model, stop_ids)
        self._cache = _allocate_cache(model)
        self._pool = BlockPool(self._cache.shape[3])
        self.running: list[Sequence] = []
        self.tokens_computed = 0

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        self.waiting = deque(sequence for sequence in self.waiting if not sequence.abandoned())
        for sequence in [sequence for sequence in self.running if sequence.abandoned()]:
            self._retire(sequence)
        work = sorted(self._schedule(), key=lambda part: (part[2] - part[1] > 1, part[2]))
        if not work:
            return []
        tokens = [token for sequence, start, end in work for token in sequence.tokens[start:end]]
        positions = [position for _, start, end in work for position in range(start, end)]
        last_rows = np.cumsum([end - start for _, start, end in work]) - 1
        ready = [index for index, (sequence, _, end) in enumerate(work) if end == len(sequence.tokens)]
        device = self._model.device
        logits_sv = self._model(
            input_ids=torch.tensor([tokens], device=device),
            position_ids=torch.tensor([positions], device=device),
            logits_to_keep=torch.as_tensor(last_rows[ready], device=device),
            use_cache=False,
            attend=_CachedAttention(self._cache, work),
        ).logits[0]
        self.tokens_computed += len(tokens)
        sampling = [work[index][0] for index in ready]
        if sampling:
            sample(sampling, logits_sv)
        ended = [s for s in sampling if self.has_stopped(s) or len(s.tokens) == s.max_length]
        for sequence in ended:
            self._retire(sequence)
        return ended

    def close(self) -> None:
        super().close()
        del self._cache

    def _schedule(self) -> list[tuple[Sequence, int, int]]:
        """Each sequence's span of tokens for this step, in order of arrival."""
        work: list[tuple[Sequence, int, int]] = []
        budget = _STEP_TOKENS
        while budget and (len(work) < len(self.running) or self._admit()):
            sequence = self.running[len(work)]
            start, end = sequence.computed, min(len(sequence.tokens), sequence.computed + budget)
            sequence.computed, budget = end, budget - (end - start)
            self._pool.publish(sequence.lease, sequence.tokens, end)
            work.append((sequence, start, end))
        return work

    def _admit(self) -> bool:
        """A sequence gets all the room that it can need at once, so none is ever preempted."""
        if not self.waiting:
            return False
        lease = self._pool.acquire(self.waiting[0].tokens, self.waiting[0].max_length)
        if lease is None:
            return False
        sequence = self.waiting.popleft()
        sequence.lease, sequence.computed = lease, len(lease.digests) * BLOCK
        # Masked positions are still multiplied, and untouched memory may hold NaN.
        self._cache[:, :, :, lease.blocks[len(lease.digests) :]] = 0
        self.running.append(sequence)
        return True

    def _retire(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._pool.release(sequence.lease)


class _CachedAttention:
    """One step's attention. Letters in names: t tokens, s sequences, h heads, l length, d head size."""

    def __init__(self, cache: Tensor, work: list[tuple[Sequence, int, int]]) -> None:
        self._cache, device = cache, cache.device
        slots = [
            s.lease.blocks[p // BLOCK] * BLOCK + p % BLOCK
            for s, start, end in work
            for p in range(start, end)
        ]
        self._slots = torch.tensor(slots, device=device)
        tables = [(s.lease.blocks[: -(-end // BLOCK)], end - start, end) for s, start, end in work]
        self._prefills = [(torch.tensor(blocks, device=device), n, end) for blocks, n, end in tables if n > 1]
        # Decoding sequences are padded to the longest of their group, so group those of like length.
        self._decodes = []
        decoding = [(blocks, end) for blocks, n, end in tables if n == 1]
        for _, members in groupby(decoding, key=lambda member: (member[1] >> 8).bit_length()):
            lists, lengths = zip(*members, strict=True)
            width = len(lists[-1])
            padded = torch.tensor([blocks + blocks[:1] * (width - len(blocks)) for blocks in lists])
            visible = torch.arange(width * BLOCK) < torch.tensor(lengths)[:, None]
            self._decodes.append((padded.to(device), visible[:, None, None].to(device)))

    def __call__(
        self, layer: int, query_htd: Tensor, key_htd: Tensor, value_htd: Tensor, scale: float
    ) -> Tensor:
        cache = self._cache[layer]
        _, kv_heads, _, _, size = cache.shape
        cache.flatten(2, 3).index_copy_(2, self._slots, torch.stack([key_htd, value_htd]))
        outputs, row = [], 0
        for blocks, visible in self._decodes:
            count = len(blocks)
            stored = cache.index_select(2, blocks.flatten()).view(2, kv_heads, count, -1, size)
            key_shld, value_shld = stored.transpose(1, 2)
            # The query heads that share a key head stand in as its queries, so no key is repeated.
            queries = query_htd[:, row : row + count].transpose(0, 1).reshape(count, kv_heads, -1, size)
            output = scaled_dot_product_attention(queries, key_shld, value_shld, visible, scale=scale)
            outputs.append(output.reshape(count, -1, size).transpose(0, 1))
            row += count
        for blocks, count, end in self._prefills:
            key_hld, value_hld = cache.index_select(2, blocks).flatten(2, 3)[:, :, :end]
            outputs.append(_causal_attention(query_htd[:, row : row + count], key_hld, value_hld, scale))
            row += count
        return torch.cat(outputs, dim=1)


def _allocate_cache(model: PreTrainedModel) -> Tensor:
    """Layers × (keys, values) × heads × blocks × BLOCK × head size. It always holds one whole context."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    budget = _cache_bytes(model.device)
    tokens = min(budget // (config.num_hidden_layers * 2 * heads * size * model.dtype.itemsize), 1 << 20)
    blocks = max(tokens, config.max_position_embeddings) // BLOCK + 1
    shape = (config.num_hidden_layers, 2, heads, blocks, BLOCK, size)
    return torch.empty(shape, dtype=model.dtype, device=model.device)


def _cache_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else _CPU_CACHE_BYTES


def _causal_attention(query_htd: Tensor, key_hld: Tensor, value_hld: Tensor, scale: float) -> Tensor:
    """Attention for queries that are the last t of the l keys' tokens."""
    queries, keys = query_htd.shape[1], key_hld.shape[1]
    if query_htd.is_cuda:  # CUDA's kernel for fp32 cannot share a key head between query heads.
        repeats = len(query_htd) // len(key_hld)
        key_hld, value_hld = key_hld.repeat_interleave(repeats, 0), value_hld.repeat_interleave(repeats, 0)
    return scaled_dot_product_attention(
        query_htd[None],
        key_hld[None],
        value_hld[None],
        attn_mask=None if queries == keys else causal_lower_right(queries, keys),
        is_causal=queries == keys,
        scale=scale,
        enable_gqa=len(query_htd) != len(key_hld),
    )[0]
