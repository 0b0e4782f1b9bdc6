"""How large a pack can be, and how much of its forward pass has to be run again to fit in memory."""

from dataclasses import dataclass

import torch

from mhrl.training.replay import LOGITS_PER_CHUNK, Scorer

_CPU_ROOM = 2 << 30
_USABLE_SHARE = 0.85
_FEWEST_PACK_TOKENS = {"cpu": 2_048, "cuda": 16_384}


@dataclass(frozen=True)
class Memory:
    """Sizes are in bytes, and but for `room` they are for one token in one layer."""

    room: float
    """For activations. It depends on nothing that varies between runs, so neither do the packs."""
    layers: int
    hidden: int
    activations: float
    fewest_tokens: int

    def pack_tokens(self, longest_call: int) -> int:
        """Twice the longest call repeats under a tenth of the work, and more would cost recomputation."""
        fitting = int(self.room / self._need(self.layers))
        return max(longest_call, min(fitting, max(2 * longest_call, self.fewest_tokens)))

    def plan(self, tokens: int) -> tuple[int, bool]:
        """How many layers to recompute, and whether to remember their attention."""
        for recomputed in range(self.layers + 1):
            if tokens * self._need(recomputed) <= self.room:
                return recomputed, True
        return self.layers, False

    def _need(self, recomputed: int) -> float:
        """The backward pass of a layer takes about as much again as its forward pass kept."""
        whole = max(1, self.layers - recomputed) + 1
        return recomputed * 2 * self.hidden + whole * self.activations


def estimate(scorer: Scorer, dtype: torch.dtype, device: torch.device, ranks: int) -> Memory:
    width, layers = scorer.model.config.get_text_config().hidden_size, max(1, len(scorer.layers))
    room = float(_CPU_ROOM)
    if device.type == "cuda":
        # A trained weight has its gradient and two moments, and in one process a rounded copy.
        trained = 16 + (dtype.itemsize if ranks == 1 else 0)
        state = sum(w.numel() * (trained if w.requires_grad else dtype.itemsize) for w in scorer.parameters())
        embeddings = sum(weight.numel() for weight in scorer.model.get_input_embeddings().parameters())
        room = _USABLE_SHARE * torch.cuda.get_device_properties(device).total_memory - state / ranks
        room -= 12 * embeddings + 20 * LOGITS_PER_CHUNK["cuda"]
    # Qwen3's and Llama's layers keep about 2.3 numbers for each row of their matrices.
    activations = 2.3 * dtype.itemsize * scorer.layer_rows
    return Memory(room, layers, width * dtype.itemsize, activations, _FEWEST_PACK_TOKENS[device.type])
