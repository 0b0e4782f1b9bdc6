"""Model loading, and the arithmetic that the engine and the trainer must share to agree on probabilities.

Most models can take one row of tokens with their positions, and an `attend` function that decides what each
token sees. That is how the engine pages its cache and the trainer walks a tree with no model code.
"""

import ctypes
import gc
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AttentionInterface,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import logging

from mhrl.errors import InputError
from mhrl.weights import Precision

Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
"""(layer, queries, keys, values, scale) to outputs. Each tensor is heads × tokens × head size."""


def compute_dtype(precision: Precision) -> torch.dtype:
    """`auto` is bf16 where the processor has instructions for it."""
    if precision != "auto":
        return torch.bfloat16 if precision == "bf16" else torch.float32
    if torch.cuda.is_available():
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
    return torch.bfloat16 if native else torch.float32


def load_config(folder: Path) -> PreTrainedConfig:
    try:
        config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (ValueError, OSError) as error:
        raise InputError(f"transformers cannot read the model in {folder}: {error}") from error
    return config


def load_model(folder: Path) -> PreTrainedModel:
    """In fp32 on the CPU, and in evaluation mode: dropout would make it a policy that never sampled."""
    release_memory()
    logging.disable_progress_bar()
    config = load_config(folder)
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    # A model that also sees images is loaded whole, so that its checkpoints keep its architecture.
    sees = config.get_text_config() is not config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    try:
        loaded: Any = (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            attn_implementation="eager" if capped else None,  # The default leaves the cap out.
            output_loading_info=True,
        )
    except (SafetensorError, ValueError, OSError) as error:
        raise InputError(f"The weights in {folder} cannot be loaded: {error}") from error
    model: PreTrainedModel = loaded[0]
    if missing := loaded[1]["missing_keys"]:  # transformers would fill them in at random.
        raise InputError(f"The weights in {folder} lack {len(missing)} tensors, such as {min(missing)}.")
    return model


def round_weights(weights: Iterable[Tensor], dtype: torch.dtype) -> None:
    """Unlike `Module.to`, this spares buffers, such as the rotary frequencies."""
    for weight in weights:
        weight.data = weight.data.to(dtype)


@torch.no_grad()
def adopt_attend(model: PreTrainedModel) -> bool:
    """Make a model from `load_model` take `attend`, unless that would change what it computes.

    A short trial cannot show a window, so the configuration has to rule those out. Then a branch of a small
    tree must come out as it does alone, which it will not if anything but attention mixes tokens.
    """
    config, stock = model.config.get_text_config(), model.config._attn_implementation
    context = getattr(config, "max_position_embeddings", None)
    windowed = context is None or (getattr(config, "sliding_window", None) or context) < context
    kinds = getattr(config, "layer_types", None) or ["other" if windowed else "full_attention"]
    if set(kinds) != {"full_attention"} or varies_with_length(model) or not model.is_backend_compatible():
        return False
    positions, branch, layers = torch.tensor([0, 1, 2, 3, 4, 5, 2, 3]), [0, 1, 6, 7], []
    tokens, visible = torch.arange(1, 9) * config.vocab_size // 9, torch.ones(8, 8).tril().bool()
    visible[6:, 2:6] = False

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        layers.append(layer)
        return scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True)

    alone = model(input_ids=tokens[None, branch], use_cache=False).logits[0]
    model.set_attn_implementation("mhrl")
    try:
        row = model(input_ids=tokens[None], position_ids=positions[None], use_cache=False, attend=attend)
        error = (row.logits[0, branch] - alone).norm() / alone.norm()
        if error < 2e-4 and layers == list(range(config.num_hidden_layers)):
            return True
    except _NotPlainAttention:
        pass
    model.set_attn_implementation(stock)
    return False


def varies_with_length(model: PreTrainedModel) -> bool:
    """Whether later tokens change how earlier ones come out, as when LongRoPE switches its scale."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return rope.get("rope_type") == "longrope"


def log_probabilities(logits_tv: Tensor, temperature: float | Tensor) -> Tensor:
    return torch.log_softmax(logits_tv.float() / temperature, dim=-1)


def release_memory() -> None:
    """Give back what the last model used. glibc would keep it for that model's thread, which is gone."""
    gc.collect()
    torch.cuda.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)


class _NotPlainAttention(Exception):
    pass


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    size, extras = query.shape[-1], [options.get(name) for name in ("softcap", "s_aux", "position_bias")]
    if (window := options.get("sliding_window")) and window < module.config.max_position_embeddings:
        raise _NotPlainAttention
    fusable = size == value.shape[-1] and size % 8 == 0 and size <= 256
    if "attend" not in options or not fusable or any(each is not None for each in (attention_mask, *extras)):
        raise _NotPlainAttention
    scale, layer = options.get("scaling") or size**-0.5, getattr(module, "layer_idx", None)
    output_htd = options["attend"](layer, query[0].to(value.dtype), key[0].to(value.dtype), value[0], scale)
    return output_htd.transpose(0, 1)[None], None


AttentionInterface.register("mhrl", _attention)
