import pytest
from sample_run import say, use

from mhrl.episode import Call
from mhrl.report.turns import read_message, read_turns


def told(calls):
    return [
        (turn.rewritten, [said.text for said in turn.edits], [said.text for said in turn.new])
        for turn in read_turns(calls, None)
    ]


def step(*texts):
    """The texts are the user's and the assistant's by turns, and the last is the reply."""
    *prompt, reply = [say(["user", "assistant"][index % 2], text) for index, text in enumerate(texts)]
    return Call(prompt, reply, None)


def test_an_answer_is_told_each_time_that_it_comes():
    calls = [step("go", "ls"), step("go", "ls", "ok", "ls"), step("go", "ls", "ok", "ls", "ok", "ls")]
    assert told(calls) == [(False, [], ["go"]), (False, [], ["ok"]), (False, [], ["ok"])]


def test_a_history_that_is_cut_at_every_step_is_not_told_again():
    calls = [step("go", "a"), step("go", "a", "ok", "b")]
    calls += [step("go", "a", "cut", "b", "ok", "c"), step("go", "a", "cut", "b", "cut", "c", "ok", "d")]
    assert told(calls)[2:] == [(True, ["cut"], ["ok"]), (True, [], ["ok"])]


def test_asking_again_without_the_reply_adds_nothing():
    calls = [step("go", "a"), step("go", "a", "ok", "nonsense"), step("go", "a", "ok", "b")]
    assert told(calls)[2] == (True, [], [])


def test_coming_back_from_another_conversation_tells_only_its_result():
    calls = [step("go", "delegate"), step("search", "found"), step("go", "delegate", "result", "done")]
    assert told(calls)[1:] == [(True, ["search"], []), (True, [], ["result"])]


@pytest.mark.parametrize(
    "arguments", ['{"a": "\\ud800"}', '{"a": NaN}', "[]", pytest.param('{"a":' * 200_000, id="deep")]
)
def test_arguments_that_are_no_json_object_stay_text(arguments):
    assert read_message(say("assistant", None, tool_calls=use("c", arguments))).tool_calls[0][2] == arguments


def test_parts_of_any_kind_become_text():
    parts = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {}}, {"type": "own"}]
    assert read_message(say("user", parts)).text == 'See\n[image]\n{"type":"own"}'
