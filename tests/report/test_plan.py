import json

import numpy as np
import polars as pl
import pytest
from rich.console import Console

from mhrl.errors import InputError
from mhrl.report.plan import plan_document, plan_from
from mhrl.report.plan_view import plan_view


def table(rates, attempts, harness="h"):
    rewards = np.random.default_rng(0).random((attempts, len(rates))) < rates
    return pl.DataFrame(
        {
            "task": [f"t{number:03}" for number in range(len(rates))] * attempts,
            "harness": harness,
            "arm": np.repeat([f"arm{attempt % 2}" for attempt in range(attempts)], len(rates)),
            "reward": rewards.ravel().astype(float),
        }
    )


PAPER = np.random.default_rng(1).beta(0.055, 1.22, 500)


def shown(plan):
    console = Console(width=1000)
    with console.capture() as capture:
        console.print(plan_view(plan))
    return capture.get()


def test_attempts_go_to_the_mixed_tasks_whatever_the_order_of_rows():
    earlier = table(np.repeat([0, 0.5, 1], [300, 100, 100]), 24)
    plan = plan_document(earlier, 4)
    attempts = np.array(list(plan["attempts"].values()))
    assert attempts.sum() == 4 * 500
    assert attempts[300:400].min() > 4 * np.delete(attempts, range(300, 400)).max() >= 4
    assert plan["uniform_mde_pp"] == pytest.approx(280 * np.sqrt(100 * 2 * 0.25 / 4) / 500, rel=0.05)
    assert plan["mde_pp"] < 0.7 * plan["uniform_mde_pp"]
    assert plan == plan_document(earlier.sample(fraction=1, shuffle=True, seed=0), 4)
    assert f"it is {plan['uniform_mde_pp']:.2f} pp" in shown(plan)


def test_a_task_with_no_earlier_outcome_lies_between_a_dead_one_and_a_mixed_one():
    earlier = table(np.repeat([0, 0.5], [150, 50]), 24)
    plan = plan_document(earlier, 8, tasks=[*earlier["task"].unique().sort()[1:], "new"])
    assert plan["attempts"]["t001"] < plan["attempts"]["new"] < plan["attempts"]["t199"]
    assert (plan["unseen_tasks"], plan["earlier_episodes"], len(plan["attempts"])) == (1, 199 * 24, 200)


@pytest.mark.parametrize("rates", [np.full(200, 0.3), np.zeros(200), np.ones(200), np.array([0.5])])
@pytest.mark.parametrize("earlier", [1, 8])
@pytest.mark.parametrize("attempts", [1, 4])
def test_where_tasks_are_alike_attempts_are_uniform(rates, earlier, attempts):
    plan = json.loads(json.dumps(plan_document(table(rates, earlier), attempts), allow_nan=False))
    assert (plan["recommended"], set(plan["attempts"].values())) == ("uniform", {attempts})
    assert plan["mde_pp"] == plan["uniform_mde_pp"] > 0
    assert f"Make {attempts} attempt" in shown(plan)


@pytest.mark.parametrize(("attempts", "recommended"), [(4, "uniform"), (14, "uniform"), (64, "allocated")])
def test_a_pilot_comes_out_of_the_budget(attempts, recommended):
    earlier = table(PAPER, 24).drop("arm")
    free, paid = plan_document(earlier, attempts), plan_document(earlier, attempts, pilot=True)
    assert (free["recommended"], paid["recommended"]) == ("allocated", recommended)
    assert free["mde_pp"] < paid["mde_pp"] <= paid["uniform_mde_pp"] == free["uniform_mde_pp"]
    pilot = 12_000 if recommended == "allocated" else 0
    assert 2 * sum(paid["attempts"].values()) + pilot == paid["budget_episodes"] == 2 * 500 * attempts
    assert "12,000 episodes are paid for" in shown(paid)


def test_one_outcome_per_task_is_too_few_and_a_pilot_is_priced():
    small, large = (plan_document(table(PAPER, 1), attempts) for attempts in (2, 256))
    assert small["recommended"] == large["recommended"] == "uniform"
    assert (small["new_pilot"]["episodes"], small["new_pilot"]["pays"]) == (1000, False)
    assert large["new_pilot"]["pays"]
    assert large["new_pilot"]["mde_pp"] < large["uniform_mde_pp"]
    assert "1,000 episodes of the budget" in shown(small)


def test_harnesses_are_averaged_unless_one_is_chosen(tmp_path):
    rates = np.full(400, 0.5)
    failed = table(rates, 1, "broken").with_columns(reward=pl.lit(None, pl.Float64))
    both = pl.concat([table(rates, 4, "aider"), table(rates, 4, "react"), failed]).drop("arm")
    both.write_csv(path := tmp_path / "earlier.csv")
    one, mean = plan_from(path, 2, harnesses=["react"]), plan_from(path, 2)
    assert (one["harnesses"], mean["harnesses"]) == (["react"], ["aider", "react"])
    assert one["mde_pp"] == pytest.approx(280 * np.sqrt(2 * 0.25 / 2 / 400), rel=0.03)
    assert mean["mde_pp"] == pytest.approx(one["mde_pp"] / np.sqrt(2), rel=0.01)
    with pytest.raises(InputError, match="Did you mean 'aider'"):
        plan_from(path, 2, harnesses=["ader"])
    with pytest.raises(InputError, match="from 1 to 1024"):
        plan_from(path, 0)
    with pytest.raises(InputError, match="not a run folder"):
        plan_from(tmp_path, 2)
    failed.write_csv(path)
    with pytest.raises(InputError, match="no graded"):
        plan_from(path, 2)


def test_names_stay_text():
    earlier = table(PAPER, 24, "[red]\x1b[2J").with_columns(task="[/b]\x07" + pl.col("task"))
    text = shown(plan_document(earlier, 4))
    assert r"[red]\x1b[2J" in text
    assert r"[/b]\x07t" in text


def test_a_cell_whose_harness_never_ran_is_no_evidence(tmp_path):
    rows = [f"t{n // 4},h,a,{int(n % 7 == 0)},finished" for n in range(80)]
    crashes = [f"t{n // 4},{cell},0,harness_error" for cell in ("h,b", "g,a") for n in range(80)]
    plans = []
    for lines in (rows, rows + crashes):
        (tmp_path / "table.csv").write_text("\n".join(["task,harness,arm,reward,ending", *lines]))
        plans.append(plan_from(tmp_path / "table.csv", 4))
    assert plans[0] == plans[1]
