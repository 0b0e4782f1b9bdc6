import runpy
from pathlib import Path

import pytest
from helpers import save_tiny_model

from mhrl.credit.lists import advantages
from mhrl.errors import InputError

EXAMPLE = Path(__file__).parents[2] / "examples/trl_credit.py"
REWARDS = [1, 1, 1, 0, 0, 0, 0, 0] * 2
"""Of one batch: two tasks, each under two harnesses, four times."""
EXPECTED = {
    "within": [*[3**-0.5] * 3, -(3**0.5), *[0] * 4] * 2,
    "cross": [*[(5 / 3) ** 0.5] * 3, *[-(0.6**0.5)] * 5] * 2,
}


@pytest.mark.parametrize("rule", EXPECTED)
def test_trl_trains_on_our_advantages(rule, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    model = save_tiny_model(tmp_path / "model", ["1", "2", "3", "4", "+", "=", "plus"])
    trainer = runpy.run_path(EXAMPLE)["make_trainer"](str(model), rule, str(tmp_path / "out"))
    before, seen, loss = trainer.model.lm_head.weight.clone(), [], trainer._compute_loss
    plus = trainer.processing_class.convert_tokens_to_ids("plus")

    def watched(model, batch):
        asked_in_words = (batch["prompt_ids"] == plus).any(1).tolist()
        seen.append(sorted(zip(asked_in_words, batch["advantages"].tolist(), strict=True)))
        return loss(model, batch)

    trainer.reward_funcs, trainer._compute_loss = [lambda **batch: REWARDS], watched
    trainer.train()
    expected = sorted(zip(([False] * 4 + [True] * 4) * 2, EXPECTED[rule], strict=True))
    assert seen == [[(harness, pytest.approx(value, abs=1e-5)) for harness, value in expected]] * 2
    assert not trainer.model.lm_head.weight.equal(before)


def test_an_ungraded_episode_joins_no_group_and_gets_zero():
    found = advantages("cross", [7] * 4, ["a", "b", "a", "b"], [1, 0, None, float("nan")])
    assert found.tolist() == pytest.approx([1, -1, 0, 0], abs=1e-5)


@pytest.mark.parametrize(("rewards", "message"), [([1], "hold 2, 2 and 1"), ([1, float("inf")], "infinite")])
def test_lists_that_cannot_be_credited_are_refused(rewards, message):
    with pytest.raises(InputError, match=message):
        advantages("cross", ["t", "t"], ["a", "b"], rewards)
