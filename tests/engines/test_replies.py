"""Tool calls and thinking under Qwen3's own chat templates, with byte tokens and random weights."""

import asyncio
import json

import numpy as np
import pytest
from helpers import manifest_of, qwen_template, save_tiny_model, stock_logprobs, stock_model
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mhrl.engines.embedded import EmbeddedEngine
from mhrl.engines.engine import BadRequest, Chat, ContextOverflow, Request
from mhrl.engines.replies import read_reply
from mhrl.engines.settings import EngineSettings
from mhrl.engines.template import Template
from mhrl.episode import Call
from mhrl.harnesses.script import say, use
from mhrl.training.schedule import Schedule
from mhrl.weights import find_weights

PROPERTIES = {"command": {"type": "string"}, "seconds": {"type": "integer"}}
TOOLS = [{"type": "function", "function": {"name": "bash", "parameters": {"properties": PROPERTIES}}}]
ASK = Chat([{"role": "user", "content": "hi"}], TOOLS)
CALL = '<tool_call>\n{"name": "bash", "arguments": {"command": "ls"}}\n</tool_call>'


def save_qwen(folder, template="qwen3"):
    """`ab` is a token beside `a` and `b`, and the model has more ids than the tokenizer, as Qwen3 has."""
    words = ["<|im_start|>", "ab", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    save_tiny_model(folder, [], vocab_size=len(words) + 20)
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, [("a", "b")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    options = {"eos_token": "<|im_end|>", "chat_template": qwen_template(template)}
    PreTrainedTokenizerFast(tokenizer_object=core, **options).save_pretrained(folder)
    return find_weights(str(folder), folder, "fp32")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module", params=["qwen3", "qwen3_coder"])
def template(request, tmp_path_factory):
    return Template(save_qwen(tmp_path_factory.mktemp("qwen"), request.param).folder, EngineSettings())


@pytest.fixture
def complete(qwen):
    with EmbeddedEngine(qwen, EngineSettings()).running() as engine:
        yield lambda chat, seed=0, limit=40: asyncio.run(engine.complete(Request(chat, 1.0, limit, seed)))


@given(
    st.lists(st.text("a \n\t\"'\\{}é🙂", max_size=12), min_size=1, max_size=3), st.sampled_from(["", "So:"])
)
def test_tool_calls_come_back_as_the_template_wrote_them(template, commands, text):
    sent = [{"command": command, "seconds": 3} for command in commands]
    message = say(text) | {"tool_calls": [use("bash", **arguments)["tool_calls"][0] for arguments in sent]}
    read = template.reply(ASK, template.prompt(ASK), template.forced_reply(ASK, message).tolist(), 0)
    assert [json.loads(call["function"]["arguments"]) for call in read["tool_calls"]] == sent
    assert (read["content"], len({call["id"] for call in read["tool_calls"]})) == (text, len(sent))


def test_the_prompt_holds_the_tools_their_results_and_the_templates_options(qwen):
    history = [
        *ASK.messages,
        use("bash", command="ls"),
        {"role": "tool", "content": [{"type": "text", "text": "x"}]},
    ]
    template = Template(qwen.folder, EngineSettings(template_options={"enable_thinking": False}))
    prompt = template.decode(template.prompt(Chat(history, TOOLS)).tolist())
    assert json.dumps(TOOLS[0]) in prompt
    assert f"{CALL}<|im_end|>\n<|im_start|>user\n<tool_response>\nx\n" in prompt
    assert prompt.endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize(
    ("text", "content", "thinking", "calls"),
    [
        ("", "", None, 0),
        ("<think>\nnever done", "", "never done", 0),
        (f"<think>\n{CALL}\n</think>\n\nNo.", "No.", CALL, 0),
        (f"<think>a</think>\n{CALL}\n{CALL}", "", "a", 2),
        ("  See the <think> tag.\n", "  See the <think> tag.\n", None, 0),
        *[
            (broken, broken, None, 0)
            for broken in (
                CALL[:-20],
                f"{CALL}<tool_call>[1]</tool_call>",
                CALL.replace('"bash"', "7"),
                CALL.replace("ls", r"\ud83d"),
                "<tool_call>" + "[" * 5000,
            )
        ],
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_empty_broken_or_only_thinking_reply_is_still_a_message(text, content, thinking, calls):
    message = read_reply(text, "", TOOLS, "hermes", 0)
    assert (message["content"], message.get("reasoning_content")) == (content, thinking)
    assert len(message.get("tool_calls", ())) == calls


def test_a_call_in_tags_that_was_cut_short_is_text():
    text = "<tool_call>\n<function=bash>\n<parameter=command>\nrm -rf bui"
    assert read_reply(text, "", TOOLS, "qwen3_coder", 0) == say(text)


pieces = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<function=bash>",
    "<parameter=seconds>",
    CALL,
]


@given(st.lists(st.sampled_from([*pieces, "</parameter>", "{", '"a"', "\n"])).map("".join), st.booleans())
def test_any_text_is_a_message_and_with_no_tools_offered_none_is_a_call(text, as_tags):
    assert json.dumps(read_reply(text, "", TOOLS, "qwen3_coder" if as_tags else "hermes", 0))
    plain = read_reply(text, "", [], "hermes", 0)
    assert "tool_calls" not in plain
    assert "reasoning_content" in plain or plain["content"] == text


def test_each_sampled_token_is_trained_once_behind_the_prompt_that_it_really_had(qwen, complete):
    """The template drops the first turn's thinking, and the harness re-spaces a call and drops a turn."""
    thought = say("one") | {"reasoning_content": "secret"}
    spaced = say("") | {"tool_calls": [{"function": {"name": "bash", "arguments": '{ "command":"ls" }'}}]}
    user = {"role": "user", "content": "go on"}
    histories = [[user], [user, thought, user], [user, thought, user, spaced, user], [user, spaced, user]]
    calls = [complete(Chat(history, TOOLS), seed).tokens for seed, history in enumerate(histories)]
    template = Template(qwen.folder, EngineSettings())
    assert "secret" not in template.decode(calls[1].prompt.tolist())
    # Random bytes are no text, so these ids are not what their text would be split into.
    assert all(
        template._encode(template.decode(c.sampled.tolist())).tolist() != c.sampled.tolist() for c in calls
    )

    manifest = manifest_of([("task", "harness", 1, calls)])
    (batch,) = Schedule(1 << 20).packs(manifest.records([0, 1, 2, 3]), 0)
    assert batch.targets.tolist() == [token for call in batch.calls for token in calls[call].sampled]
    for number, call in enumerate(calls):
        assert manifest.tokens(number)[0].tolist() == [*call.prompt, *call.sampled]
        np.testing.assert_allclose(
            call.logprobs, stock_logprobs(stock_model(qwen.folder), call).detach(), atol=1e-4
        )


def test_calls_that_cannot_be_trained_on_are_counted_and_a_long_one_is_never_cut(complete):
    tokens = complete(ASK).tokens
    left_out = [
        Call([], {}, tokens, **{flag: flag != "delivered"}) for flag in ("side", "delivered", "constrained")
    ]
    manifest = manifest_of([("task", "h", 1, [tokens, *left_out]), ("task", "h", 0, [])])
    summary, length = manifest.summary(), len(tokens.prompt) + len(tokens.sampled)
    assert (summary["calls"], summary["untrained_calls"], summary["episodes_without_calls"]) == (1, 3, 1)
    assert summary["longest_call_tokens"] == length
    assert [len(batch.tokens) for batch in Schedule(10).packs(manifest.records([0]), 0)] == [length - 1]


def test_a_stop_string_ends_the_reply_and_its_tokens_stay_in_the_ids(qwen, complete):
    free = complete(ASK, limit=100)
    letter = next(char for char in free.message["content"][5:] if char.isascii() and char.isalnum())
    stopped = complete(Chat(ASK.messages, TOOLS, {"stop": letter}), limit=100)
    before = free.message["content"].partition(letter)[0]
    assert (stopped.message["content"], stopped.finish_reason) == (before, "stop")
    assert (
        Template(qwen.folder, EngineSettings())
        .decode(stopped.tokens.sampled.tolist())
        .startswith(before + letter)
    )


def test_a_huge_prompt_overflows_and_a_smaller_context_holds(qwen):
    template = Template(qwen.folder, EngineSettings(context_tokens=64))
    for size in (64, 8_000_000):
        with pytest.raises(ContextOverflow, match="is 64 tokens"):
            template.prompt(Chat([{"role": "user", "content": "x" * size}]))


def test_tools_are_refused_where_the_template_has_none(tiny):
    with (
        EmbeddedEngine(tiny, EngineSettings()).running() as engine,
        pytest.raises(BadRequest, match="no tools"),
    ):
        asyncio.run(engine.complete(Request(ASK, 1.0, 1, 0)))
