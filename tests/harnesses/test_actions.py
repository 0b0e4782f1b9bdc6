"""Turns become labels, in each harness's own protocol."""

import json
import time
from pathlib import Path

import pytest
from helpers import bash
from hypothesis import given
from hypothesis import strategies as st

from mhrl.episode import Action, Call
from mhrl.errors import InputError
from mhrl.harnesses.actions import label_calls, labeller_key
from mhrl.harnesses.registry import built_in, get_harness
from mhrl.harnesses.script import say, use
from mhrl.rollout.reference import ReferenceEngine

EPISODES = {
    "react": [
        (say(f"First:\n{bash('grep -r add .')}\n{bash('pytest')}"), "search"),
        (say("I will run pytest."), "other"),
        (say(bash("pytest; sed -i s/-/+/ calc.py")), "edit+test"),
        (say(bash("submit")), "submit"),
    ],
    "toolcall": [
        (say('Look: {"tool": "read", "path": "a"} {"tool": "done"}'), "inspect"),
        (say('{"tool": "replace"}'), "edit"),
        (say('{"tool": "write"}'), "write"),
        (say('{"tool": ["done"]}'), "other"),
        (say('{"tool": "done"}'), "submit"),
    ],
    "openhands": [
        (use("file_editor", command="view"), "inspect"),
        (use("file_editor", command="create"), "write"),
        (use("file_editor", command="insert"), "edit"),
        (use("terminal", command="pytest"), "test"),
        (use("bash", command="pytest", is_input=True), "other"),
        (use("task_tracker", command="view"), "plan"),
        (use("finish"), "submit"),
        (say("Done."), "submit"),
    ],
    "qwen-code": [
        (use("todo_write"), "plan"),
        (use("grep_search"), "search"),
        (use("list_directory"), "inspect"),
        (use("write_file"), "write"),
        (use("run_shell_command", command="git diff"), "version_control"),
        (use("bash", command="git diff"), "other"),
        (say(" "), "other"),
        (say("Done."), "submit"),
    ],
    "swe-agent": [
        (use("str_replace_editor", command="str_replace"), "edit"),
        (use("bash", command="str_replace_editor view calc.py"), "inspect"),
        (use("search_dir"), "search"),
        (say("Done."), "other"),
        (use("bash", command="cd /repo && submit"), "submit"),
        (use("submit"), "submit"),
    ],
    "opencode": [
        (use("glob"), "search"),
        (use("edit"), "edit"),
        (use("todowrite"), "plan"),
        (use("bash", command="python a.py"), "run"),
        (say("Done."), "submit"),
    ],
    "mini-swe-agent": [
        (use("bash", command="submit"), "other"),
        (use("bash", command="grep COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT a"), "search"),
        (use("bash", command="echo 'COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT' && cat a"), "submit+inspect"),
    ],
}
json_values = st.recursive(
    st.none() | st.integers() | st.text(max_size=5) | st.sampled_from(["view", "ls", "\ud800", "done"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["command", "is_input", "tool"]), inner),
    max_leaves=5,
)


def harness_of(name):
    """With no validation, which would need SWE-agent's folder."""
    return built_in()[name].model_construct(name=name)


def mine(**settings):
    return get_harness("mine", {"mine": {"command": ["agent"], **settings}})


def label(harness, *replies):
    return label_calls(harness, [Call([], reply, None) for reply in replies])


def calling(*tools, arguments="{}"):
    calls = [{"function": {"name": tool, "arguments": arguments}} for tool in tools]
    return {"role": "assistant", "content": None, "tool_calls": calls}


@pytest.mark.parametrize("name", EPISODES)
def test_each_turn_gets_one_word(name):
    replies, words = zip(*EPISODES[name], strict=True)
    assert label(harness_of(name), *replies) == " ".join(words)


@pytest.mark.parametrize(("name", "labels"), [("react", "edit submit"), ("toolcall", "inspect edit submit")])
def test_a_real_episode_is_labelled(name, labels, play, calc):
    harness = get_harness(name)
    assert label_calls(harness, play(harness, ReferenceEngine(harness, calc, None)).calls) == labels


def test_several_calls_in_a_turn_are_joined_by_priority_and_other_is_dropped():
    assert label(harness_of("opencode"), calling("read", "webfetch", "edit", "read")) == "edit+inspect"


def test_side_calls_and_undelivered_calls_are_no_turns():
    calls = [Call([], say("A title"), None, side=True), Call([], use("edit"), None, delivered=False)]
    assert label_calls(harness_of("opencode"), calls) == ""
    assert label_calls(harness_of("opencode"), [*calls, Call([], use("read"), None)]) == "inspect"


def test_a_harness_with_no_tools_to_label_has_no_labels():
    assert {name for name in built_in() if label(harness_of(name)) is None} == {"aider", "rewrite"}
    assert label(mine(), use("bash", command="ls")) is None


def test_a_users_harness_declares_what_its_tools_mean():
    harness = mine(actions={"sh": "shell", "files": "editor", "look": "inspect", "no tool": "submit"})
    replies = use("sh", cmd="pytest"), use("files", command="create"), use("look"), use("x"), say("Done.")
    assert label(harness, *replies) == "test write inspect other submit"
    assert label(mine(actions={"no tool": "shell"}), say(bash("ls")), say("ls")) == "inspect other"


def test_a_misspelt_meaning_is_named():
    with pytest.raises(InputError, match=r"harness\.mine\.actions\.sh: 'shel' is not an action.*shell"):
        mine(actions={"sh": "shel"})


def test_declared_meanings_change_the_labels_key_and_not_the_episodes():
    harnesses = [mine(), mine(actions={"sh": "shell"}), mine(actions={"sh": "run"})]
    assert {harness.key for harness in harnesses} == {"871165489b8b4c9accb6fb3042e6e9b9"}
    assert len({labeller_key(harness) for harness in harnesses}) == 3


@given(st.sampled_from(list(EPISODES)), json_values, st.integers(0, 60))
def test_malformed_output_still_gets_one_word_per_turn(name, value, cut):
    tools, text = list(harness_of(name).meanings()), json.dumps(value)
    replies = [calling(*tools, arguments=arguments) for arguments in (value, text, text[:cut])]
    words = label(harness_of(name), *replies, say(text), say(None), {"tool_calls": value}).split(" ")
    assert len(words) == 6
    assert {action for word in words for action in word.split("+")} <= set(Action)


@pytest.mark.parametrize(
    ("name", "piece"),
    [("react", "```a\n"), ("react", "`"), ("toolcall", '{"'), ("toolcall", '{"a":'), ("swe-agent", "[")],
)
def test_a_megabyte_of_repetition_is_quick(name, piece):
    text, start = piece * (1_000_000 // len(piece)), time.process_time()
    assert label(harness_of(name), say(text), calling("bash", arguments=text)) == "other other"
    assert time.process_time() - start < 5


def test_public_trajectories_get_the_labels_of_the_model_labelled_sample(public_data, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import actions as benchmark

    unseen = benchmark.held_out(list(benchmark.trajectories(public_data / "trajectories")))
    assert list(benchmark.expected()) == benchmark.draw(unseen)
    assert benchmark.disagreements(unseen) == []
