import asyncio
import weakref

import numpy as np
import pytest
import torch
from helpers import save_tiny_model, stock_logprobs, stock_model, tokens
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from mhrl.engines import batcher
from mhrl.engines.blocks import BLOCK, BlockPool
from mhrl.engines.embedded import EmbeddedEngine
from mhrl.engines.engine import Chat, ContextOverflow, Request
from mhrl.engines.settings import EngineSettings
from mhrl.engines.template import Template
from mhrl.errors import HostError
from mhrl.weights import find_weights


def request(words, temperature=1.0, max_tokens=12, seed=0):
    return Request(
        Chat([{"role": "user", "content": " ".join(f"w{w}" for w in words)}]), temperature, max_tokens, seed
    )


def complete(engine, requests):
    async def together():
        return await asyncio.gather(*map(engine.complete, requests))

    return asyncio.run(together())


@pytest.fixture
def engine(tiny):
    with EmbeddedEngine(tiny, EngineSettings()).running() as running:
        yield running


@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_batched_logprobs_equal_those_of_the_stock_model_even_with_a_small_cache(
    tmp_path, family, monkeypatch
):
    monkeypatch.setattr(batcher, "_cache_bytes", lambda device: 0)
    monkeypatch.setattr(batcher, "_STEP_TOKENS", 100)
    folder = save_tiny_model(tmp_path, [f"w{n}" for n in range(40)], family, max_position_embeddings=700)
    random = np.random.default_rng(0)
    stems = random.integers(40, size=(3, 600))
    requests = [
        request([*stems[seed % 3, : random.integers(600)], *random.integers(40, size=3)], 0.6, seed=seed)
        for seed in range(30)
    ]
    with EmbeddedEngine(find_weights(str(folder), folder, "fp32"), EngineSettings()).running() as engine:
        completions = complete(engine, requests)
        assert engine.sampler.tokens_computed > 1.5 * stems.size  # So prefixes were evicted.
    stock = stock_model(folder)
    for completion in completions:
        expected = stock_logprobs(stock, completion.tokens, 0.6).detach()
        np.testing.assert_allclose(completion.tokens.logprobs, expected, atol=1e-4)


@pytest.mark.parametrize(("family", "config"), [("mistral", {"sliding_window": 4}), ("mamba", {})])
def test_a_model_that_cannot_be_paged_is_sampled_through_its_own_cache(tmp_path, family, config):
    folder = save_tiny_model(tmp_path, [f"w{n}" for n in range(40)], family, **config)
    (folder / "generation_config.json").write_text('{"repetition_penalty": 5.0, "eos_token_id": 2}')
    with EmbeddedEngine(find_weights(str(folder), folder, "fp32"), EngineSettings()).running() as engine:
        completions = complete(engine, [request(range(9), 0.6, seed=seed) for seed in range(6)])
    assert len({tuple(each.tokens.sampled) for each in completions}) == 6
    for each in completions:
        assert len(each.tokens.sampled) == 12 or each.tokens.sampled[-1] == 2
        expected = stock_logprobs(stock_model(folder), each.tokens, 0.6).detach()
        np.testing.assert_allclose(each.tokens.logprobs, expected, atol=1e-4)


def test_an_engine_that_has_stopped_holds_no_memory_even_while_it_is_referred_to(tiny):
    with EmbeddedEngine(tiny, EngineSettings()).running() as engine:
        complete(engine, [request([1])])
        held = [weakref.ref(engine.sampler._model), weakref.ref(engine.sampler._cache)]
        size, reserved = engine.sampler._cache.nbytes, torch.cuda.memory_reserved()
    assert all(reference() is None for reference in held)
    if torch.cuda.is_available():
        assert torch.cuda.memory_reserved() <= reserved - size


def test_a_shared_prefix_is_computed_once(engine):
    completions = complete(engine, [request([5] * 400, max_tokens=1, seed=seed) for seed in range(10)])
    assert engine.sampler.tokens_computed <= len(completions[0].tokens.prompt) + 9 * BLOCK
    before = engine.sampler.tokens_computed
    complete(engine, [request([5] * 400 + [6] * 20, max_tokens=1)])
    assert engine.sampler.tokens_computed - before <= 25 + BLOCK


def test_concurrent_calls_share_forward_passes(engine, monkeypatch):
    steps, step = [], engine.sampler.step
    monkeypatch.setattr(engine.sampler, "step", lambda: steps.append(1) or step())
    completions = complete(engine, [request([seed], max_tokens=40, seed=seed) for seed in range(20)])
    assert len(steps) < sum(len(completion.tokens.sampled) for completion in completions) / 2


def test_a_sample_depends_on_its_seed_and_not_on_its_neighbours(engine):
    requests = [request([1, 2, seed], seed=seed) for seed in range(8)]
    together = [completion.tokens.sampled.tolist() for completion in complete(engine, requests)]
    assert together == [complete(engine, [one])[0].tokens.sampled.tolist() for one in requests]


def test_samples_follow_the_models_distribution(engine, tiny):
    completions = complete(engine, [request([3], 2.0, 1, seed) for seed in range(1500)])
    prompt = torch.tensor(completions[0].tokens.prompt, dtype=torch.long)
    expected = (
        (stock_model(tiny.folder)(prompt[None]).logits[0, -1].double() / 2).softmax(-1).detach().numpy()
    )
    counts = np.bincount(
        [completion.tokens.sampled[0] for completion in completions], minlength=len(expected)
    )
    assert chisquare(counts, 1500 * expected).pvalue > 0.001


def test_temperature_zero_is_greedy(engine, tiny):
    call = complete(engine, [request([3, 4], 0.0)])[0].tokens
    prompt = torch.tensor(call.prompt, dtype=torch.long)[None]
    greedy = stock_model(tiny.folder).generate(prompt, max_new_tokens=12, do_sample=False)
    assert call.sampled.tolist() == greedy[0, len(call.prompt) :].tolist()


def test_the_stop_token_stays_in_the_ids_and_none_is_added_on_length(engine):
    completions = complete(engine, [request([seed], 3.0, 20, seed) for seed in range(30)])
    assert {completion.finish_reason for completion in completions} == {"stop", "length"}
    for completion in completions:
        sampled, stopped = completion.tokens.sampled, completion.finish_reason == "stop"
        assert (sampled[-1] == 2) == stopped
        assert stopped or len(sampled) == 20
        assert len(completion.tokens.logprobs) == len(sampled)
        assert "</s>" not in completion.message["content"]


def test_a_reply_is_clamped_to_the_context_and_a_longer_prompt_overflows(engine):
    call = complete(engine, [request([1] * 2041, max_tokens=500)])[0].tokens
    assert 2046 < len(call.prompt) + len(call.sampled) <= 2048
    with pytest.raises(ContextOverflow):
        complete(engine, [request([1] * 2048)])


def test_a_crash_reaches_every_waiting_call(engine, monkeypatch):
    monkeypatch.setattr(engine.sampler, "step", lambda: 1 / 0)
    for _ in range(2):
        with pytest.raises(HostError, match="division by zero"):
            complete(engine, [request([1]), request([2])])


def test_a_demonstration_is_the_reply_as_the_template_writes_it(tiny):
    template, messages = Template(tiny.folder, EngineSettings()), Chat([{"role": "user", "content": "w0"}])
    forced = template.forced_reply(messages, {"role": "assistant", "content": "w1 w2"})
    expected = tokens([1, 0, 3, 2, 1, 0], [4, 5, 2])
    assert (template.prompt(messages).tolist(), forced.tolist()) == (expected.prompt.tolist(), [4, 5, 2])


@pytest.mark.parametrize(("prompt", "sampled"), [([1], [3, 4, 5, 6, 2]), ([1, 3], [4, 5, 6, 2])])
def test_thinking_is_kept_from_the_harness_whoever_opens_it(tmp_path, prompt, sampled):
    template = Template(save_tiny_model(tmp_path, ["<think>", "rm", "</think>", "ls"]), EngineSettings())
    reply = template.reply(Chat([]), np.array(prompt), sampled, 0)
    assert (reply["content"].strip(), reply["reasoning_content"].strip()) == ("ls", "rm")


@given(st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=4), st.booleans()), max_size=30))
def test_a_lease_never_gets_a_block_that_holds_another_prefix(arrivals):
    pool, held, live = BlockPool(8), {}, []
    for pattern, release_one in arrivals:
        if release_one and live:
            pool.release(live.pop(0)[0])
        prompt = [token for token in pattern for _ in range(BLOCK)]
        lease = pool.acquire(prompt, len(prompt))
        assert lease or live
        if lease:
            for index in range(len(lease.digests), len(pattern)):
                held[lease.blocks[index]] = pattern[: index + 1]
            pool.publish(lease, prompt, len(prompt))
            live.append((lease, pattern))
        for lease, pattern in live:
            assert [held[block] for block in lease.blocks] == [pattern[: n + 1] for n in range(len(pattern))]


def test_calls_that_are_given_up_do_not_hold_up_the_others(engine):
    async def go():
        tasks = [
            asyncio.create_task(engine.complete(request([n % 40] * 900, max_tokens=1))) for n in range(40)
        ]
        await tasks[0]
        for task in tasks:
            task.cancel()
        return await asyncio.wait_for(engine.complete(request([1], max_tokens=1)), 60)

    assert len(asyncio.run(go()).tokens.sampled) == 1


def test_the_configs_stop_tokens_count_where_there_is_no_generation_config(tmp_path):
    (save_tiny_model(tmp_path, ["a"], eos_token_id=3) / "generation_config.json").unlink()
    assert Template(tmp_path, EngineSettings()).stop_ids == {2, 3}
