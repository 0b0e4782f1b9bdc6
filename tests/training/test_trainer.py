import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import manifest_of, save_tiny_model, stock_logprobs, stock_model, tokens
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_jobs import TEMPERATURE, job_of, record_of, run, steps_of, weights_of
from transformers import AutoConfig, AutoModelForImageTextToText

from mhrl.credit.assign import assign
from mhrl.credit.rules import load_rule
from mhrl.errors import InputError, IntegrityError
from mhrl.training.loss import replay_loss
from mhrl.training.preflight import require_trainable
from mhrl.training.replay import Scorer
from mhrl.training.settings import Placement, ReplaySettings
from mhrl.training.steps import plan_steps, round_shares, token_weights
from mhrl.weights import find_weights


def episode_logprobs(folder, episodes):
    model = stock_model(folder)
    return np.array([sum(stock_logprobs(model, c, TEMPERATURE).sum().item() for c in e[3]) for e in episodes])


def test_the_trainers_logprobs_match_the_samplers_before_the_first_step(tiny, manifest, tmp_path):
    assert record_of(run(job_of(tiny, manifest, tmp_path)))["ess"] == pytest.approx(1, abs=1e-6)
    (reference,) = tmp_path.glob("references/*")
    np.testing.assert_allclose(np.load(reference), *manifest.logprobs.blocks(), atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"learning_rate": 2e-4, "epochs": 8, "step_tokens": 10_000},
        {"learning_rate": 1e-3, "epochs": 8, "step_tokens": 10_000, "lora_rank": 4},
        {"learning_rate": 1e-4, "regime": "records"},
    ],
)
def test_training_raises_advantaged_episodes_and_lowers_the_others(
    tiny, episodes, manifest, tmp_path, settings
):
    out = run(job_of(tiny, manifest, tmp_path, **settings))
    change = episode_logprobs(out, episodes) - episode_logprobs(tiny.folder, episodes)
    won = np.array([reward for _, _, reward, _ in episodes], bool)
    assert change[won].mean() > 0.1
    assert change[~won].mean() < -0.1
    assert (change[won] > 0).mean() >= 0.8


def test_sft_raises_the_probability_of_what_it_imitates(tiny, episodes, manifest, tmp_path):
    out = run(replace(job_of(tiny, manifest, tmp_path, learning_rate=1e-3, epochs=3), advantages=None))
    assert (episode_logprobs(out, episodes) > episode_logprobs(tiny.folder, episodes)).mean() > 0.9
    assert steps_of(out)["kl"].is_null().all()


@pytest.mark.parametrize("temperature", [0.0, 0.6])
def test_sft_is_plain_likelihood_at_any_sampling_temperature(tiny, episodes, tmp_path, temperature):
    job = job_of(tiny, manifest_of(episodes[:8], temperature=temperature), tmp_path)
    (loss,) = steps_of(run(replace(job, advantages=None, steps=[[0]])))["loss"]
    assert loss == pytest.approx(
        -stock_logprobs(stock_model(tiny.folder), episodes[0][3][0]).mean().item(), rel=1e-5
    )


def test_a_model_that_also_sees_images_keeps_its_architecture_and_its_vision_tower(tiny, manifest, tmp_path):
    text = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    text |= {"vocab_size": 43, "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    text |= {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(base := tmp_path / "base")
    (base / "preprocessor_config.json").write_text("{}")
    job = job_of(replace(tiny, folder=base), manifest, tmp_path, learning_rate=1e-3)
    out = run(replace(job, advantages=None, steps=[[0]]))
    before, after = (load_file(folder / "model.safetensors") for folder in (base, out))
    assert AutoConfig.from_pretrained(out).architectures == ["Qwen3_5ForConditionalGeneration"]
    assert (out / "preprocessor_config.json").exists()
    assert before.keys() == after.keys()
    assert all(
        torch.equal(before[name], after[name]) == ("visual" in name) for name in before if "mlp" in name
    )


def test_a_model_that_fails_in_bf16_is_found_by_the_preflight(tmp_path):
    folder = save_tiny_model(tmp_path, ["a", "b"], "xglm", head_dim=..., ffn_dim=16)
    require_trainable(find_weights(".", folder, "fp32"), [ReplaySettings()], Placement(), None)
    with pytest.raises(InputError, match=r'fails a trial pass.*Try precision = "fp32"'):
        require_trainable(find_weights(".", folder, "bf16"), [ReplaySettings()], Placement(), None)


def test_a_lora_checkpoint_is_a_plain_model_whose_matrices_moved_by_that_rank(tiny, manifest, tmp_path):
    out = run(job_of(tiny, manifest, tmp_path, lora_rank=2, learning_rate=1e-2))
    before, after = (load_file(folder / "model.safetensors") for folder in (tiny.folder, out))
    assert before.keys() == after.keys()
    for name, weight in before.items():
        rank = torch.linalg.matrix_rank(torch.atleast_2d(after[name] - weight), atol=1e-5)
        assert rank == (2 if "proj" in name else 0)


def test_a_steps_figures_equal_those_from_the_stock_model_and_reach_tensorboard(
    tiny, episodes, manifest, tmp_path
):
    job = job_of(tiny, manifest, tmp_path, learning_rate=3e-3, epochs=2, step_tokens=10_000)
    once = run(replace(job, key="once", steps=job.steps[:1]))
    steps = steps_of(run(job))
    model, by_episode = stock_model(once), []
    for *_, calls in episodes:
        now = torch.cat([stock_logprobs(model, call, TEMPERATURE) for call in calls]).detach().numpy()
        by_episode.append(np.exp(now - np.concatenate([call.logprobs for call in calls])))
    ratios, credit = np.concatenate(by_episode), np.repeat(job.advantages, list(map(len, by_episode)))
    expected = {
        "kl": np.mean([np.minimum(10, 1 / each + np.log(each) - 1).mean() for each in by_episode]),
        "mean_ratio": ratios.mean(),
        "ess": ratios.sum() ** 2 / (ratios**2).sum() / len(ratios),
        "clipped_share": np.where(credit > 0, ratios > 1.2, (ratios < 0.8) | (ratios > 3)).mean(),
    }
    assert expected["clipped_share"] > 0.05
    assert steps.select(list(expected)).row(1, named=True) == pytest.approx(expected, rel=1e-3)
    events = EventAccumulator(str(job.tensorboard)).Reload()
    for name in ("loss", "kl", "gradient_norm", "mean_ratio", "ess", "clipped_share", "tokens_per_s"):
        assert [(each.step, each.value) for each in events.Scalars(name)] == [
            (number, pytest.approx(value)) for number, value in enumerate(steps[name], 1)
        ]


def test_arms_of_one_seed_get_the_same_batches_and_one_reference_pass(tiny, manifest, tmp_path, monkeypatch):
    seen, labels, real = [], [], Scorer.forward

    def watching(scorer, pack, *rest):
        if torch.is_grad_enabled():
            seen[-1].append((pack.calls, pack.tokens.tolist()))
        return real(scorer, pack, *rest)

    monkeypatch.setattr(Scorer, "forward", watching)
    made = []
    for rule in ("within", "cross", "coverage_matched", "residualized"):
        seen.append([])
        made.append(run(job_of(tiny, manifest, tmp_path, rule, rule), lambda *call: labels.append(call)))
    assert seen[0] == seen[1] == seen[2] == seen[3]
    assert len(seen[0]) > 2
    run(replace(job_of(tiny, manifest, tmp_path), seed=18), lambda *call: labels.append(call))
    assert labels.count(("reference pass", 0, 4)) == 1
    assert not torch.equal(weights_of(made[0]), weights_of(made[1]))


def test_each_regime_has_its_own_steps_and_rate(manifest):
    papers, default = ReplaySettings(regime="records"), ReplaySettings()
    steps = plan_steps(manifest, papers, 1, ["w10", "w11"])
    assert sorted(steps) == [[call] for call in range(64)] != steps
    assert (
        len(plan_steps(manifest, default, 1, ["w10", "w11"])) == 8
    )  # So small a corpus gets a step per tree.
    assert (papers.rate, default.rate, ReplaySettings(lora_rank=8).rate) == pytest.approx((3e-7, 1e-6, 1e-5))


def test_a_round_takes_its_share_of_steps_however_many_its_manifest_has(manifest):
    epoch = plan_steps(manifest, ReplaySettings(), 1, ["w10"])
    short, long = (plan_steps(manifest, ReplaySettings(), 1, ["w10"], total) for total in (3, 9))
    assert (short, long[:4], len(long)) == (epoch[:3], epoch, 9)
    assert (round_shares(81_216, 2), round_shares(8, 3)) == ([40_608] * 2, [3, 3, 2])


def test_steps_hold_whole_trees_in_an_order_that_follows_the_seed(manifest):
    settings, harnesses = ReplaySettings(step_tokens=200), ["w10", "w11"]
    steps = plan_steps(manifest, settings, 1, harnesses)
    assert sorted(call for step in steps for call in step) == list(range(64))
    assert all(len(step) == 8 * len({call // 8 for call in step}) for step in steps)
    assert 1 < len(steps) < 8
    assert (
        plan_steps(manifest, settings, 1, harnesses) == steps != plan_steps(manifest, settings, 2, harnesses)
    )
    assert sum(map(len, plan_steps(manifest, settings, 1, ["w10"]))) == 32


def test_a_nine_call_win_and_a_one_call_loss_pull_equally(tmp_path):
    manifest = manifest_of([("t", "h", 1, [tokens([1], [2, 3])] * 9), ("t", "h", 0, [tokens([1], [4])])])
    assert assign(manifest.episodes, load_rule("within", tmp_path)).advantages == pytest.approx(
        [1, -1], abs=1e-5
    )
    assert list(token_weights(manifest, list(range(10))).values()) == pytest.approx([0.5 / 18] * 9 + [0.5])


def test_a_step_of_3e_7_moves_the_fp32_weights_under_bf16_compute(tiny, manifest, tmp_path):
    out = run(
        job_of(replace(tiny, precision="bf16"), manifest, tmp_path, learning_rate=3e-7, step_tokens=10_000)
    )
    before, after, record = weights_of(tiny.folder), weights_of(out), record_of(out)
    assert after.dtype == torch.float32
    assert (before != after).float().mean() > 0.9
    served = 100 * (before.bfloat16() != after.bfloat16()).double().mean().item()
    assert record["changed_in_bf16_pct"] == pytest.approx(served)
    assert served < 2


def test_replay_stops_if_the_trainer_and_the_sampler_disagree(tiny, episodes, tmp_path):
    with pytest.raises(IntegrityError, match="disagree about the same weights"):
        run(job_of(tiny, manifest_of(episodes, tiny.key, temperature=1.0), tmp_path))
    with pytest.raises(IntegrityError, match="too far from the one that collected"):
        run(job_of(tiny, manifest_of(episodes, "another model", temperature=5.0), tmp_path))
    assert not list((tmp_path / "checkpoints").iterdir())


def test_a_gradient_that_is_not_finite_is_skipped_and_many_stop_the_run(tiny, manifest, tmp_path):
    job = job_of(tiny, manifest, tmp_path, step_tokens=1, epochs=2)
    job.advantages[0] = np.nan
    with pytest.raises(IntegrityError, match="2 of 16 gradients were not finite"):
        run(job)
    out = run(replace(job, steps=job.steps[:8] + [step for step in job.steps if 0 not in step]))
    assert (record_of(out)["steps"], steps_of(out)["gradient_norm"].null_count()) == (21, 1)
    assert weights_of(out).isfinite().all()


def test_forced_tokens_are_never_replayed_as_samples(tiny, tmp_path):
    forced = replace(tokens([1], [2]), logprobs=None)
    with pytest.raises(IntegrityError, match="only SFT"):
        run(job_of(tiny, manifest_of([("t", "h", 1, [forced]), ("t", "h", 0, [forced])]), tmp_path))


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [
        (1, 2, -2, -2),
        (1.5, 1, -1.2, 0),
        (0.5, 1, -0.5, -0.5),
        (0.5, -1, 0.8, 0),
        (2, -1, 2, 2),
        (5, -1, 3, 0),
    ],
)
def test_the_clipped_loss_by_hand(ratio, advantage, loss, slope):
    logprob = torch.tensor(math.log(ratio), requires_grad=True)
    value = replay_loss(
        logprob, torch.tensor(0.0), logprob.detach(), torch.tensor(advantage), ReplaySettings()
    ).loss
    value.backward()
    assert (value.item(), logprob.grad.item()) == pytest.approx((loss, slope))


@pytest.mark.parametrize("log_ratio", [200.0, -200.0])
def test_a_log_ratio_of_200_gives_finite_gradients(log_ratio):
    logprobs, other = torch.zeros(3, requires_grad=True), torch.full((3,), -log_ratio)
    loss = replay_loss(logprobs, other, other, torch.tensor([-1.0, 0.0, 1.0]), ReplaySettings()).loss.sum()
    loss.backward()
    assert loss.isfinite()
    assert logprobs.grad.isfinite().all()
