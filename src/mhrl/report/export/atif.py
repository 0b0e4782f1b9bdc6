"""Trajectories in Harbor's Agent Trajectory Interchange Format, one file per episode."""

from collections.abc import Iterable
from typing import Any

import msgspec

from mhrl.report.export.job import Job, Row, Written, cell_name, file_name
from mhrl.report.turns import Said, Turn, read_turns

Json = dict[str, Any]

VERSION = "ATIF-v1.7"
_EXTRA = (
    *("stage", "arm", "seed", "task", "attempt", "verdict", "reward", "reason", "ending", "seconds"),
    *("retries", "action_labels"),
)


def write(job: Job) -> Written:
    episodes = job.rollouts()
    credited = job.run.advantages.select("episode", "arm", "seed", "advantage")
    advantages = credited.rows_by_key("episode", named=True)
    with job.folder() as folder:
        for row in job.each(episodes):
            trajectory = _trajectory(job, row, advantages.get(row["episode"], []))
            (cell := folder / cell_name(row)).mkdir(exist_ok=True)
            with (cell / f"{file_name(row['task'])}+attempt{row['attempt']}.json").open("xb") as file:
                file.write(msgspec.json.encode(trajectory))
    return Written(len(episodes), "episode", len(episodes))


def _trajectory(job: Job, row: Row, advantages: list[Json]) -> Json:
    episode, ledger = row["episode"], job.run.ledger
    calls, notes = ledger.transcript(episode), ledger.notes(episode)
    turns = list(read_turns(calls, row["action_labels"]))
    agent = {"name": row["harness"], "version": notes.harness_version, "model_name": row["arm"]}
    tools = {tool["function"]["name"]: tool for call in calls if not call.side for tool in call.tools}
    steps = _steps(turns) or [{"step_id": 1, "source": "system", "message": "The harness made no call."}]
    head = {"schema_version": VERSION, "session_id": episode}
    return head | {
        "trajectory_id": episode,
        "agent": agent | {"tool_definitions": list(tools.values()), "extra": {"policy": notes.policy}},
        "steps": steps,
        "subagent_trajectories": [
            head | {"trajectory_id": _side_id(turn), "agent": agent, "steps": _steps([turn], side=True)}
            for turn in turns
            if turn.call.side
        ],
        "final_metrics": {
            "total_prompt_tokens": row["prompt_tokens"],
            "total_completion_tokens": row["sampled_tokens"],
            "total_cached_tokens": row["cached_tokens"],
            "total_steps": len(steps),
        },
        "extra": {name: row[name] for name in _EXTRA} | {"advantages": advantages},
    }


def _steps(turns: Iterable[Turn], side: bool = False) -> list[Json]:
    steps: list[Json] = []
    asked: dict[str, Json] = {}
    """By id, the last step that made each tool call."""
    answered: Json | None = None

    def add(step: Json) -> Json:
        steps.append(step := {"step_id": len(steps) + 1, **step})
        asked.update((each["tool_call_id"], step) for each in step.get("tool_calls", ()))
        return step

    for turn in turns:
        if turn.call.side and not side:
            reference = {"subagent_trajectory_ref": [{"trajectory_id": _side_id(turn)}]}
            add({"source": "system", "message": "Side call", "observation": {"results": [reference]}})
            continue
        for said in turn.new:
            if said.role == "tool" and said.answers in asked:
                _observe(asked[said.answers], {"source_call_id": said.answers, "content": said.text})
            elif said.role == "assistant":
                add(_agent(said) | {"is_copied_context": True})
            elif said.role in ("user", "tool") and answered:
                _observe(answered, _result(said))
            else:
                add({"source": "user" if said.role == "user" else "system", "message": said.text})
        if turn.rewritten:
            # The boundary "replace" would have each such step repeat the whole history.
            add(
                {
                    "source": "system",
                    "message": "The harness rewrote the history.",
                    "observation": {"results": list(map(_result, turn.edits))},
                    "extra": {"context_management": {"type": "rewrite", "boundary": "edit"}},
                }
            )
        step = add(_sampled(turn))
        answered = step if turn.call.delivered else answered
    return steps


def _sampled(turn: Turn) -> Json:
    call = turn.call
    names = "prompt_tokens", "completion_tokens", "cached_tokens"
    return _agent(turn.reply) | {
        "llm_call_count": 1,
        "metrics": dict(zip(names, call.usage, strict=True)),
        "extra": {"actions": turn.actions, "delivered": call.delivered, "constrained": call.constrained},
    }


def _agent(said: Said) -> Json:
    step: Json = {"source": "agent", "message": said.text}
    if said.reasoning:
        step["reasoning_content"] = said.reasoning
    for identifier, name, given in said.tool_calls:
        arguments = (
            {"arguments": {}, "extra": {"text": given}} if isinstance(given, str) else {"arguments": given}
        )
        step.setdefault("tool_calls", []).append(
            {"tool_call_id": identifier, "function_name": name, **arguments}
        )
    return step


def _result(said: Said) -> Json:
    return {"content": said.text, "extra": {"role": said.role}}


def _observe(step: Json, result: Json) -> None:
    step.setdefault("observation", {"results": []})["results"].append(result)


def _side_id(turn: Turn) -> str:
    return f"side-call-{turn.number}"
