"""Prefix-tree replay beside one row per call, and beside rows merged wherever a call extends another.

    python benchmarks/replay.py --json

Each side takes the same training step, packing and optimizer included, with the same random model,
precision, attention kernels and chunked head. Only the layout differs. A GPU runs the corpus at full length
on a few layers of Qwen3-8B, and a CPU runs it at a sixteenth on a small Qwen3, with no tree split.
"""

import argparse
import json
import math
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from replay_baselines import Rows
from replay_corpus import episodes, manifest_of, unshared
from torch import Tensor
from transformers import Qwen3Config, Qwen3ForCausalLM
lazy from replay_peers import trl_seconds

from mhrl.store.manifest import Manifest
from mhrl.training.group import Group
from mhrl.training.learner import Learner
from mhrl.training.loss import Terms, replay_loss
from mhrl.training.packing import Pack
from mhrl.training.schedule import Schedule
from mhrl.training.settings import ReplaySettings
from mhrl.training.trainer import accumulate_gradient
from mhrl.weights import Weights

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
WIDTHS = (
    *("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "vocab_size"),
)
MODELS = {"small": (256, 768, 4, 1, 64, 1_024), "qwen3-8b": (4_096, 12_288, 32, 8, 128, 151_936)}
CPU_ROW_TOKENS = 2_048
"""Rows gain nothing from a larger pack, and on a CPU they would lose its caches."""
SETTINGS = ReplaySettings(learning_rate=1e-30, max_gradient_norm=1e30)
"""The optimizer does all its work, and every side still has the same weights."""


def save_random_model(name: str, layers: int, folder: Path) -> None:
    widths = dict(zip(WIDTHS, MODELS[name], strict=True))
    config = Qwen3Config(**widths, num_hidden_layers=layers, max_position_embeddings=40_960)
    torch.manual_seed(0)
    with DEVICE:
        Qwen3ForCausalLM(config).bfloat16().save_pretrained(folder)


def operations(learner: Learner, schedule: Schedule | Rows, corpus: Manifest) -> float:
    """Of the matrix products in a step's forward and backward passes. Recomputation is not counted."""
    config, layers = learner.scorer.model.config, learner.scorer.layers
    per_token = sum(weight.numel() for layer in layers for weight in layer.parameters() if weight.ndim == 2)
    per_pair = 2 * config.num_hidden_layers * config.num_attention_heads * config.head_dim
    per_row = config.hidden_size * config.vocab_size
    return 6.0 * sum(
        per_token * len(pack.tokens)
        + per_pair * int((pack.positions + 1).sum())
        + per_row * len(np.unique(pack.rows))
        for pack in schedule.packs(corpus.records(every_call(corpus)), 0)
    )


def every_call(corpus: Manifest) -> list[int]:
    return list(range(len(corpus.calls)))


def take_step(
    learner: Learner, schedule: Schedule | Rows, corpus: Manifest, calls: list[int]
) -> tuple[float, list[Tensor]]:
    """Its seconds and its gradient."""
    credit = np.random.default_rng(0).normal(size=len(corpus.episodes))[corpus.calls["row"].to_numpy()]

    def objective(pack: Pack, logprobs: Tensor) -> Terms:
        start, advantages = logprobs.detach(), torch.tensor(np.repeat(credit[pack.calls], pack.counts))
        return replay_loss(logprobs, start, start, advantages.to(start, non_blocking=True), SETTINGS)

    learner.schedule, started = schedule, time.perf_counter()
    accumulate_gradient(learner, corpus, calls, objective)
    gradient = [weight.grad for weight in learner.weights.values()]
    learner.update()
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - started, [each.cpu() for each in gradient]


def distance(own: list[Tensor], other: list[Tensor]) -> float:
    gaps = [(mine - theirs).norm().item() for mine, theirs in zip(own, other, strict=True)]
    return math.hypot(*gaps) / math.hypot(*(mine.norm().item() for mine in own))


def measure(options: argparse.Namespace, folder: Path) -> dict[str, float]:
    save_random_model(options.model, options.layers, folder)
    words, shorten = MODELS[options.model][-1], 1 if GPU else 16
    corpus = manifest_of(episodes(1, options.attempts, words, shorten), folder)
    start, calls = Weights("", folder, options.precision, ""), every_call(corpus)
    learner = Learner(start, SETTINGS, 0, Group(DEVICE), corpus.calls["length"].max(), options.pack_tokens)
    if options.recompute:
        learner.memory = SimpleNamespace(plan=lambda tokens: (options.layers, True))
    trees = default = learner.schedule
    if not GPU and not options.pack_tokens:
        trees = replace(default, tokens=max(map(corpus.distinct_tokens, corpus.groups("harness")["call"])))
    row_tokens = trees.tokens if GPU else CPU_ROW_TOKENS
    sides = {"tree": trees, "merged": Rows(row_tokens, True), "per_record": Rows(row_tokens, False)}

    take_step(learner, trees, corpus, calls[-4:])
    times, gradients = {name: [] for name in sides}, {}
    for name in ("tree", "merged", "tree", "per_record", "tree"):
        seconds, gradients[name] = take_step(learner, sides[name], corpus, calls)
        times[name].append(seconds)
    seconds = {name: statistics.median(each) for name, each in times.items()}
    for name in ("per_record", "merged") if options.peers else ():
        records = corpus.records(calls)
        seconds[f"trl_{name}"] = trl_seconds(folder, records, name == "merged", options.precision == "bf16")

    apart = manifest_of(unshared(words, shorten), folder)
    pairs = [
        [take_step(learner, side, apart, every_call(apart))[0] for side in (sides["per_record"], default)]
        for _ in range(3)
    ]
    work = {name: operations(learner, side, corpus) for name, side in sides.items()}
    figures = {
        **{f"vs_{name}": each / seconds["tree"] for name, each in seconds.items() if name != "tree"},
        "flop_limit": work["per_record"] / work["tree"],
        "flop_limit_vs_merged": work["merged"] / work["tree"],
        "gradient_error": max(distance(gradients[name], gradients["tree"]) for name in sides),
        "unshared_vs_per_record": statistics.median(rows / ours for rows, ours in pairs),
        **{f"{name}_s": value for name, value in seconds.items()},
        "tokens": corpus.calls["length"].sum(),
        "distinct_tokens": corpus.distinct_tokens(calls),
        "pack_tokens": trees.tokens,
    }
    if GPU:
        distinct = operations(learner, Schedule(sys.maxsize // 2), corpus)
        figures["utilisation"] = distinct / seconds["tree"] / (options.peak_tflops * 1e12)
        figures["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--peers", action="store_true", help="time TRL's GRPOTrainer on the same rows too")
    parser.add_argument("--model", choices=MODELS, default="qwen3-8b" if GPU else "small")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16" if GPU else "fp32")
    parser.add_argument("--attempts", type=int, default=8)
    parser.add_argument("--pack-tokens", type=int, help="on a GPU, by default the trainer's own choice")
    parser.add_argument("--recompute", action="store_true", help="every layer, as a deep model has to")
    parser.add_argument("--peak-tflops", type=float, default=989, help="by default an H100 SXM's, in bf16")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measured = measure(options, Path(folder))
    figures = {k: value if isinstance(value, int) else float(f"{value:.3g}") for k, value in measured.items()}
    print(json.dumps(figures) if options.json else "\n".join(f"{k:24}{v}" for k, v in figures.items()))


if __name__ == "__main__":
    main()
