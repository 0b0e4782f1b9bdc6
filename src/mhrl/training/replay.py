"""The log-probabilities of a pack's sampled tokens. They equal those of running each call alone.

Letters in names: t tokens of the pack, r rows that predict a sampled token, n sampled tokens, e hidden size.
"""

from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from mhrl.errors import InputError
from mhrl.models import adopt_attend, log_probabilities
from mhrl.training.attention import TreeAttention
from mhrl.training.packing import Pack, lay_out

LOGITS_PER_CHUNK = {"cpu": 1 << 25, "cuda": 1 << 28}


class Scorer(torch.nn.Module):
    """Wraps a model fresh from `load_model`. Unless it takes `trees`, a pack must be a single branch."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model, self.trees = model, adopt_attend(model)
        self.layers = [
            each for each in self._decoder.modules() if isinstance(each, GradientCheckpointingLayer)
        ]
        self._check()

    def forward(self, pack: Pack, temperature: float, recomputed: int = 0, remember: bool = True) -> Tensor:
        """The first `recomputed` layers keep only their input, and with `remember` their attention too."""
        for index, layer in enumerate(self.layers):
            plain = partial(type(layer).forward, layer)
            vars(layer)["forward"] = (
                partial(checkpoint, plain, use_reentrant=False) if index < recomputed else plain
            )
        inputs: dict[str, Any] = {"input_ids": self._indices(pack.tokens)[None], "use_cache": False}
        if self.trees:
            inputs |= {
                "position_ids": self._indices(pack.positions)[None],
                "attend": TreeAttention(pack, remember),
            }
        return self._score(self._decoder(**inputs), pack, temperature)

    def _score(self, outputs: Any, pack: Pack, temperature: float) -> Tensor:
        """The LM head runs only where a token was sampled, and a chunk of rows at a time."""
        kind, hidden_te = type(outputs), outputs.last_hidden_state[0]

        def score(hidden_re: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
            logits = self._head(kind(last_hidden_state=hidden_re[None]))
            return log_probabilities(logits, temperature)[rows, targets]

        rows_r, row_of_n = np.unique(pack.rows, return_inverse=True)
        size = max(
            1, LOGITS_PER_CHUNK[hidden_te.device.type] // self.model.config.get_text_config().vocab_size
        )
        order_n = np.argsort(row_of_n, kind="stable")
        counts = np.bincount(row_of_n // size).tolist()
        chunks = hidden_te[self._indices(rows_r)].split(size)
        rows, targets = (
            self._indices(each[order_n]).split(counts) for each in (row_of_n % size, pack.targets)
        )
        # Recomputing a chunk's logits in the backward pass keeps only one chunk of them in memory.
        run = partial(checkpoint, score, use_reentrant=False) if len(chunks) > 1 else score
        return torch.cat(list(map(run, chunks, rows, targets, strict=True)))[
            self._indices(np.argsort(order_n))
        ]

    def _head(self, outputs: Any) -> Tensor:
        """The model's own code after its decoder, since some scale or cap their logits there."""
        vars(self._decoder)["forward"] = lambda *arguments, **options: outputs
        try:
            unread = outputs.last_hidden_state.new_zeros((1, 1), dtype=torch.long)
            logits: Tensor = self.model(input_ids=unread, use_cache=False).logits[0]
        finally:
            del vars(self._decoder)["forward"]
        return logits

    @property
    def _decoder(self) -> torch.nn.Module:
        decoder = cast(PreTrainedModel, self.model.base_model).get_decoder()
        if decoder is self.model:  # Llama 4 misnames its base model in transformers 5.27.
            decoder = next(self.model.children())
        return cast(torch.nn.Module, decoder)

    @property
    def layer_rows(self) -> float:
        """The weights that a token meets in a layer, over the hidden size. Only its own experts count."""
        config = self.model.config.get_text_config()
        chosen = getattr(config, "num_experts_per_tok", None)
        weights = [weight for layer in self.layers for weight in layer.parameters()]
        met = sum(w.numel() * (min(1, chosen / len(w)) if chosen and w.ndim == 3 else 1) for w in weights)
        return float(max(config.hidden_size, met / max(1, len(self.layers)) / config.hidden_size))

    def _indices(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.long).to(self.model.device, non_blocking=True)

    def trial_pack(self) -> Pack:
        """It avoids token 0: a padding token's embedding can be zero, and its gradient then NaN."""
        words = self.model.config.get_text_config().vocab_size
        return lay_out({0: (np.arange(4, 9, dtype=np.int32) * words // 9, 2)})

    @torch.no_grad()
    def _check(self) -> None:
        pack = self.trial_pack()
        attend = {"attend": TreeAttention(pack, False)} if self.trees else {}
        logits = self.model(input_ids=self._indices(pack.tokens)[None], use_cache=False, **attend).logits[0]
        expected, got = log_probabilities(logits, 1.0)[pack.rows, pack.targets], self(pack, 1.0)
        if not torch.allclose(got, expected, atol=1e-3, rtol=1e-4):
            raise InputError(
                f"A {self.model.config.model_type} cannot be trained: its logits are not finite, or are "
                "not a function of its decoder's last hidden state."
            )
