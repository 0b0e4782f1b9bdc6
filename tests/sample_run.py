"""A small finished run, written straight into a ledger, with every odd thing that a reader can meet."""

import json
from dataclasses import replace

import polars as pl
from helpers import GOLD, tokens

from mhrl.credit.assign import assign, mark_kept
from mhrl.credit.rules import load_rule
from mhrl.episode import Call, Ending, Grade, Rollout, Usage, Verdict
from mhrl.store.ledger import Label, Planned, open_ledger
from mhrl.store.manifest import freeze
from mhrl.store.run import ACTIONS_FILE, save_advantages

MARKUP = '<script>document.title = "ran"</script><img src="/leak">'
ODD_ARM = "=org/../m&del #1 <b>"
ODD_TASK = '../..%2F"?<i>'
LATIN_1 = GOLD.replace(b"+    return a + b", b"+    return a + b  # caf\xe9")
TASKS = [ODD_TASK, "t1", "t2"]
COLLECTED = {
    ("mixed", "a"): [1, 0],
    ("mixed", "b"): [0, 0],
    ("split", "a"): [1, 1],
    ("split", "b"): [0, 0],
    ("easy", "a"): [1, 1],
    ("easy", "b"): [1, 1],
}
TOOLS = [{"type": "function", "function": {"name": "bash", "parameters": {}}}]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def use(identifier, arguments):
    return [{"id": identifier, "type": "function", "function": {"name": "bash", "arguments": arguments}}]


def conversation():
    """A step, a broken tool call, a side call, a reply that was lost, and a step on a summary."""
    start = [say("system", "Be brief."), say("user", [{"type": "text", "text": "Fix calc.py."}])]
    first = say(
        "assistant", "Looking.", reasoning_content="Read it first.", tool_calls=use("c1", '{"cmd": "ls"}')
    )
    echo = say("assistant", "Looking.\n", tool_calls=use("c1", '{"cmd":"ls"}'))
    second = [*start, echo, say("tool", "calc.py", tool_call_id="c1")]
    broken = say("assistant", None, tool_calls=use("c2", '{"cmd": '))
    summarised = [start[0], say("user", "So far: one file.")]
    calls = [
        Call(start, first, None),
        Call(second, broken, None),
        Call([say("user", "Summarise.")], say("assistant", "One file."), None, side=True),
        Call(summarised, say("assistant", "Too late."), None, delivered=False),
        Call(summarised, say("assistant", f"Done. {MARKUP}\u202e"), None),
    ]
    return [replace(call, tools=TOOLS, usage=Usage(100, 7, 20)) for call in calls]


def add(ledger, planned, verdict, calls=(), patch=GOLD):
    label = Label(
        planned.episode, planned.stage, "policy", planned.harness, "1.2", planned.task, planned.attempt
    )
    if verdict is Verdict.INFRA_ERROR:
        ledger.add_failure(label, "The engine is down.")
        return
    ledger.add_rollout(label, Rollout(Ending.FINISHED, patch, list(calls), "\x1b[1mharness\x1b[0m says", 1.5))
    failed = "1 test fails", f"FAILED test_add {MARKUP}", ["test_hidden.py::test_add"]
    ledger.set_grade(label.key, "", label.key, Grade(verdict, *(() if verdict.reward else failed)))


def make_run(folder):
    """The episode `star` is the first of `base` under `a`. ODD_ARM failed its preflight under `b`."""
    folder.mkdir()
    with open_ledger(folder, write=True) as ledger:
        ledger._database.execute("PRAGMA synchronous = OFF")
        plan = _collect(ledger)
        ledger.set_plan(plan)
        training = _train(ledger, folder)
        ledger.set_plan(plan + _evaluate(ledger))
        facts = {
            "name": "sample",
            "model": "tiny",
            "source_harnesses": ["a", "b"],
            "held_out": "c",
            "training": training,
            "not_measurable": [{"arm": ODD_ARM, "harness": "b", "reason": "It calls no tool."}],
        }
        ledger.set_fact("run", facts)
    labels = {"episode": ["star"], "labeller": ["1"], "action_labels": ["search other edit+submit"]}
    pl.DataFrame(labels).write_parquet(folder / ACTIONS_FILE)
    return folder


def _collect(ledger):
    plan = []
    for (task, harness), rewards in COLLECTED.items():
        for attempt, reward in enumerate(rewards):
            plan.append(
                Planned("collect", "base", None, harness, task, attempt, f"{task}-{harness}{attempt}")
            )
            own = len(plan)
            made = [
                tokens([1, 2], [own], [-0.5]),
                tokens([9], [9]),
                tokens([1, 2, own, 3], [4, 5], [-1, -own]),
            ]
            calls = [Call([], {}, each, side=index == 1, usage=each.usage) for index, each in enumerate(made)]
            add(ledger, plan[-1], Verdict.RESOLVED if reward else Verdict.UNRESOLVED, calls)
    return plan


def _train(ledger, folder):
    manifest, training = freeze(ledger, mark_kept(ledger.outcomes()), "base", 1.0, folder / "manifests"), []
    for rule in ("within", "cross"):
        advantages = assign(manifest.episodes, load_rule(rule, folder)).advantages
        save_advantages(ledger, rule, manifest.episodes.with_columns(advantage=advantages).filter("kept"))
        training.append(
            {
                "arm": rule,
                "seed": 17,
                "round": None,
                "rule": rule,
                "manifest": manifest.key,
                "checkpoint": rule,
            }
        )
    return training


def _evaluate(ledger):
    plan = [
        Planned(
            "evaluate", arm, seed, harness, task, attempt, json.dumps([arm, seed, harness, task, attempt])
        )
        for arm, seed in [("base", None), ("cross", 17), ("cross", 18), (ODD_ARM, None)]
        for harness in "abc"
        for task in TASKS
        for attempt in range(2)
    ]
    plan[0] = plan[0]._replace(episode="star")
    add(ledger, plan[0], Verdict.INFRA_ERROR)
    add(ledger, plan[0], Verdict.UNRESOLVED, conversation(), LATIN_1)
    for number, planned in enumerate(plan[1:], 1):
        if (planned.arm, planned.harness) != (ODD_ARM, "b"):
            add(ledger, planned, Verdict.RESOLVED if number % 5 < 2 else Verdict.UNRESOLVED)
    return plan
