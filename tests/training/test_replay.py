"""Tree replay against naive replay: one call at a time through the stock model, with the loss written out."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import manifest_of, random_episodes, save_tiny_model, stock_logprobs, stock_model, tokens
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mhrl.episode import Call
from mhrl.training import attention, memory, replay, trainer
from mhrl.training.group import Group
from mhrl.training.learner import Learner
from mhrl.training.settings import ReplaySettings
from mhrl.weights import find_weights

HERE = Group(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
WORDS = [f"w{n}" for n in range(40)]


def gradient(model):
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None]).cpu()


def distance(got, expected):
    return (got - expected).norm() / expected.norm()


def naive(folder, episodes, advantages, temperature):
    model, total = stock_model(folder), 0.0
    for (*_, calls), advantage in zip(episodes, advantages, strict=True):
        for call in calls:
            logprobs, recorded = stock_logprobs(model, call, temperature), torch.tensor(call.logprobs)
            ratio = (logprobs - recorded).exp()
            gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            gain = gain.clamp(min=3 * advantage) if advantage < 0 else gain
            drift = recorded + 0.5 - logprobs
            loss = (0.01 * (drift.exp() - drift - 1).clamp(max=10) - gain).sum()
            loss = loss / sum(len(each.sampled) for each in calls) / len(episodes)
            loss.backward()
            total += loss.item()
    return total, gradient(model)


def learner_of(weights, pack_tokens=None):
    return Learner(weights, ReplaySettings(), 0, HERE, 50, pack_tokens)


def on_trees(learner, episodes, advantages, temperature=1.0):
    manifest = manifest_of(episodes, temperature=temperature)
    calls = list(range(len(manifest.calls)))
    objective = trainer.replay(manifest, manifest.recorded(calls) + 0.5, advantages, ReplaySettings())
    loss, *_ = trainer.accumulate_gradient(learner, manifest, calls, objective)
    return loss, gradient(learner.scorer.model)


def example(seed=1):
    episodes = random_episodes(np.random.default_rng(seed))
    return episodes, np.linspace(-1, 1, len(episodes))


@pytest.fixture(scope="module", params=["qwen3", "llama"])
def weights(request, tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), WORDS, request.param)
    return find_weights(str(folder), folder, "fp32")


@settings(max_examples=10)
@given(seed=st.integers(0, 2**32), pack_tokens=st.sampled_from([1, 25, 4096]))
def test_loss_and_gradient_equal_naive_replay_in_any_micro_batches(weights, seed, pack_tokens):
    episodes, advantages = example(seed)
    learner = learner_of(weights, pack_tokens)
    loss, grad = on_trees(learner, episodes, advantages, 0.8)
    expected_loss, expected_grad = naive(weights.folder, episodes, advantages.tolist(), 0.8)
    assert learner.scorer.trees
    assert loss == pytest.approx(expected_loss, rel=1e-5, abs=1e-7)
    assert distance(grad, expected_grad) < 1e-5


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LINEAR = {f"linear_{part}_head_dim": 8 for part in ("key", "value")} | {
    "linear_num_value_heads": 4,
    "linear_num_key_heads": 2,
}
MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 2.0}


@pytest.mark.parametrize(
    ("family", "config", "trees"),
    [
        ("qwen3_moe", EXPERTS, True),
        ("granite", {"logits_scaling": 4.0}, True),
        ("gpt2", {"head_dim": ..., "num_key_value_heads": ...}, True),
        ("mistral", {"sliding_window": 2048}, True),
        ("mistral", {"sliding_window": 10}, False),
        ("gemma2", {"attn_logit_softcapping": 0.1, "layer_types": ["full_attention"] * 2}, False),
        ("qwen3_next", {**EXPERTS, **LINEAR, "layer_types": ["linear_attention", "full_attention"]}, False),
        ("falcon_h1", MAMBA, False),
        ("mixtral", {"sliding_window": 10, "layer_types": ["full_attention"] * 2}, False),
        (
            "llama4_text",
            {"attention_chunk_size": 8, "intermediate_size_mlp": 32, "num_local_experts": 2},
            False,
        ),
        ("mamba", {}, False),
        ("bloom", {"head_dim": ...}, False),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 14}, False),
    ],
)
def test_any_causal_model_gets_a_layout_that_is_exact_for_it(tmp_path, family, config, trees):
    folder = save_tiny_model(tmp_path, WORDS, family, **config)
    learner, (episodes, advantages) = learner_of(find_weights(".", folder, "fp32")), example()
    assert learner.scorer.trees == trees
    expected = naive(folder, episodes, advantages.tolist(), 1.0)[1]
    assert distance(on_trees(learner, episodes, advantages)[1], expected) < 1e-5


def test_a_layer_that_mixes_tokens_is_found_even_if_the_configuration_hides_it(tiny, monkeypatch):
    from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP

    plain = Qwen3MLP.forward
    monkeypatch.setattr(Qwen3MLP, "forward", lambda self, hidden: plain(self, hidden + hidden.cumsum(1) / 50))
    learner, (episodes, advantages) = learner_of(tiny), example()
    assert not learner.scorer.trees
    expected = naive(tiny.folder, episodes, advantages.tolist(), 1.0)[1]
    assert distance(on_trees(learner, episodes, advantages)[1], expected) < 1e-5


def test_a_head_in_chunks_gives_the_same_gradient(tiny, monkeypatch):
    monkeypatch.setitem(replay.LOGITS_PER_CHUNK, HERE.device.type, 3 * 43)
    episodes, advantages = example()
    expected = naive(tiny.folder, episodes, advantages.tolist(), 1.0)[1]
    assert distance(on_trees(learner_of(tiny), episodes, advantages)[1], expected) < 1e-5


@pytest.mark.parametrize(("plan", "attentions"), [((1, True), 2), ((2, True), 2), ((2, False), 4)])
def test_recomputed_layers_give_the_same_gradient_and_need_not_attend_again(
    tiny, monkeypatch, plan, attentions
):
    expected = on_trees(learner_of(tiny), *example())[1]
    learner, runs, real = learner_of(tiny), [], attention._forward
    for layer in learner.scorer.layers:
        layer.input_layernorm.register_forward_hook(lambda *_: runs.append("layer"))
    monkeypatch.setattr(memory.Memory, "plan", lambda self, tokens: plan)
    monkeypatch.setattr(attention, "_forward", lambda *a, **k: runs.append("attention") or real(*a, **k))
    assert distance(on_trees(learner, *example())[1], expected) < 1e-6
    assert (runs.count("layer"), runs.count("attention")) == (2 + plan[0], attentions)


def test_qwen3_8b_gets_packs_that_hold_its_context_and_recomputes_only_what_does_not_fit():
    sizes = memory.Memory(45e9, layers=36, hidden=8192, activations=217e3, fewest_tokens=16_384)
    assert [sizes.pack_tokens(longest) for longest in (100, 20_000, 40_960, 90_000)] == [
        16_384,
        40_000,
        43_952,
        90_000,
    ]
    assert [sizes.plan(tokens) for tokens in (4_000, 16_384, 40_960, 90_000)] == [
        (0, True),
        (27, True),
        (35, True),
        (36, False),
    ]


def test_a_nan_at_a_masked_position_leaves_the_gradient_as_it_was(tiny):
    clean = [("t", "h", 1, [tokens([1, 2], [3, 4])])]
    masked = Call([], {}, tokens([1, 2, 3, 4], [5], [np.nan]), side=True)
    with_nan = [("t", "h", 1, [*clean[0][3], masked])]
    expected, got = (on_trees(learner_of(tiny), episodes, np.ones(1))[1] for episodes in (clean, with_nan))
    assert got.isfinite().all()
    assert distance(got, expected) < 1e-6


def test_no_tensor_grows_with_the_square_of_the_length_or_with_prompt_times_vocabulary(tmp_path, monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            result = operator(*arguments, **options or {})
            self.size = max([self.size, *(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))])
            return result

    monkeypatch.setitem(replay.LOGITS_PER_CHUNK, HERE.device.type, 1 << 20)
    folder = save_tiny_model(tmp_path, ["a"], vocab_size=20_000, max_position_embeddings=8192)
    calls = [tokens([*range(2000), *[branch] * 1500], range(300)) for branch in (1, 2)]
    learner = learner_of(find_weights(".", folder, "fp32"), 8192)
    with Largest() as largest:
        on_trees(learner, [("t", "h", 1, calls)], np.ones(1))
    assert 1_000_000 < largest.size < 1_500_000  # Two matrices of embeddings. A mask would take 3,600,000.


def test_bf16_compute_stays_close_to_fp32_and_sums_gradients_in_fp32(tiny):
    episodes = random_episodes(np.random.default_rng(2))
    exact, rounded = (
        on_trees(learner_of(replace(tiny, precision=p), 20), episodes, np.ones(len(episodes)))
        for p in ("fp32", "bf16")
    )
    assert rounded[0] == pytest.approx(exact[0], rel=0.05)
    assert rounded[0] != exact[0]
    assert distance(rounded[1], exact[1]) < 0.2
    assert (rounded[1] != rounded[1].bfloat16()).float().mean() > 0.5
