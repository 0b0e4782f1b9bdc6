"""`mhrl eval` against scripted endpoints, with real harnesses, sandboxes and grading."""

import json
import sqlite3
import subprocess
import sys
import time

import pytest
from fake_server import error, fake_server, in_turn, reply
from helpers import bash, calc_row, write_lines

import mhrl
from mhrl.errors import HostError, InputError, IntegrityError, Paused
from mhrl.store.ledger import open_ledger

KEY = "sk-the-secret-0123456789"
FIX = bash("sed -i s/-/+/ calc.py; env; cat /proc/[0-9]*/environ; grep -rs sk-the /mhrl/in")


def solver(request):
    """Two calls of 100 prompt tokens, 40 of them cached, and 10 sampled."""
    text = FIX if len(request["messages"]) < 3 else bash("submit")
    return reply(text, 100, 10, prompt_tokens_details={"cached_tokens": 40})


@pytest.fixture
def evaluate(tmp_path):
    tasks = write_lines(tmp_path / "tasks.jsonl", [calc_row(tmp_path)])

    def run(config="", models=("m",), harnesses=("react",), **options):
        (tmp_path / "models.toml").write_text(config)
        return mhrl.evaluate(
            tasks, harnesses, models, tmp_path / "run", config=tmp_path / "models.toml", **options
        )

    return run


def rates(report):
    return {(level["arm"], level["harness"]): level["rate_pct"] for level in report["levels"]}


def test_each_model_has_its_own_server_key_fields_and_limit_and_the_report_their_cost(
    evaluate, tmp_path, monkeypatch
):
    monkeypatch.setenv("ONES_KEY", KEY)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-someone-else")

    def slow(request):
        time.sleep(0.1)
        return solver(request)

    with fake_server(slow) as one, fake_server(in_turn(reply(bash("submit")))) as two:
        report = evaluate(
            f"""
            [endpoints.one]
            url = "{one.url}/chat/completions"
            model = "big/model"
            key_variable = "ONES_KEY"
            concurrency = 2
            extra = {{ reasoning_effort = "low" }}
            omit = ["temperature"]
            prices = {{ input = 2, cached_input = 0.5, output = 10 }}
            [endpoints.two]
            url = "{two.url.removesuffix("/v1")}"
            """,
            ["one", "two"],
            attempts=6,
            temperature=0.3,
        )
    assert rates(report) == {("one", "react"): 100, ("two", "react"): 0}
    assert (one.keys, two.keys, one.most_busy) == ({f"Bearer {KEY}"}, {None}, 2)
    sent = [{name: value for name, value in s.requests[-1].items() if name != "messages"} for s in (one, two)]
    assert sent == [{"model": "big/model", "reasoning_effort": "low"}, {"model": "two", "temperature": 0.3}]
    priced, free = report["usage"]
    assert (priced["calls"], priced["prompt_tokens"], priced["sampled_tokens"]) == (12, 1200, 120)
    assert (priced["cost_usd"], free["cost_usd"]) == (
        pytest.approx(12 * (60 * 2 + 40 * 0.5 + 100) / 1e6),
        None,
    )
    assert priced["seconds"] > 1.2
    page = (tmp_path / "run/report.html").read_text()
    assert "$0.0029" in page
    assert "s defaults, with temperature = 0.3" in page
    assert "sk-the-secret" not in json.dumps(one.requests)
    assert not any(KEY.encode() in file.read_bytes() for file in tmp_path.glob("run/**/*.*"))


def test_the_command_takes_an_endpoint_and_the_usual_key_and_prints_neither(evaluate, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY + "\n")
    command = [
        sys.executable,
        "-m",
        "mhrl",
        "eval",
        "--tasks",
        "tasks.jsonl",
        "--harness",
        "react",
        "--model",
        "m",
    ]
    with fake_server(in_turn(error(401, f"Wrong key {KEY}"))) as server:

        def run():
            options = ["--endpoint", server.url]
            return subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)

        refused = run()
        assert (refused.returncode, len(server.requests)) == (1, 1)
        assert "Wrong key [key]" in refused.stderr
        assert KEY not in (tmp_path / "runs/eval/status.json").read_text()
        server.answer = solver
        assert "m solves 100.0%" in run().stdout
    assert server.keys == {f"Bearer {KEY}"}


def test_a_providers_own_fields_pass_both_ways(evaluate, tmp_path):
    (tmp_path / "echo.py").write_text(
        "import json, os, urllib.request as web\n"
        "messages = [{'role': 'user', 'content': 'hi', 'cache_control': {'type': 'ephemeral'}}]\n"
        "for _ in range(2):\n"
        "    body = json.dumps({'messages': messages}).encode()\n"
        "    answer = json.load(web.urlopen(os.environ['OPENAI_BASE_URL'] + '/chat/completions', body))\n"
        "    messages.append(answer['choices'][0]['message'])\n"
    )
    signed = {"role": "assistant", "content": "ok", "extra_content": {"signature": "abc"}}
    with fake_server(in_turn(reply(signed))) as server:
        table = '[harness.echo]\npath = "echo.py"\ncommand = ["{python}", "{path}"]'
        evaluate(table, harnesses=["echo"], endpoint=server.url)
    assert server.requests[-1]["messages"] == [
        {"role": "user", "content": "hi", "cache_control": {"type": "ephemeral"}},
        signed,
    ]


def test_the_cost_limit_holds_across_resumes_and_unfinished_episodes_are_not_scored(evaluate, tmp_path):
    """A call costs $0.01, and the limit is reached in the middle of episodes."""
    config = "[endpoints.m]\nurl = '{}'\nprices = {{ input = 0, output = 1000 }}"

    def run(**options):
        with fake_server(solver) as server:
            try:
                return evaluate(
                    config.format(server.url), attempts=8, max_tokens=10, concurrency=2, **options
                )
            finally:
                calls.append(len(server.requests))

    calls = []
    for options in ({"max_cost": 0.095}, {"max_cost": 0.095}, {}):
        with pytest.raises(Paused, match=r"\$0.0900 is spent.*limit of \$0.095"):
            run(**options)
    assert calls == [9, 0, 0]
    (cell,) = mhrl.status(tmp_path / "run")["cells"]
    assert cell["graded"] == cell["resolved"] < 4
    with pytest.raises(IntegrityError, match="has not finished"):
        mhrl.make_report(tmp_path / "run")
    report = run(max_cost=1)
    assert (rates(report), report["graded_episodes"]) == ({("m", "react"): 100}, 8)
    assert report["run"]["spent_usd"] == pytest.approx(sum(calls) / 100)


def test_a_call_that_was_out_when_the_run_was_killed_still_counts(evaluate, tmp_path):
    def hang(request):
        process.kill()

    with fake_server(hang) as server:
        (tmp_path / "m.toml").write_text(
            f"[endpoints.m]\nurl = '{server.url}'\nprices = {{input = 0, output = 1}}"
        )
        options = ["--tasks", "tasks.jsonl", "--harness", "react", "--model", "m", "--config", "m.toml"]
        process = subprocess.Popen([sys.executable, "-m", "mhrl", "eval", *options], cwd=tmp_path)
        process.wait()
    with open_ledger(tmp_path / "runs/eval", write=False) as ledger:
        assert ledger.fact("spent") == pytest.approx(4096 / 1e6)


def test_a_pair_that_cannot_work_is_not_measurable_with_the_reason_and_no_episode(evaluate, tmp_path):
    def small(request):
        return error(400, "the prompt is too long") if "JSON call" in str(request) else solver(request)

    with fake_server(small, [{"id": "m", "max_model_len": 2048}]) as server:
        config = "[harness.broken]\ncommand = ['absent-program']"
        report = evaluate(config, harnesses=["react", "toolcall", "broken"], endpoint=server.url)
    assert rates(report) == {("m", "react"): 100, ("m", "toolcall"): None, ("m", "broken"): None}
    _, overflow, broken = (level["reason"] for level in report["levels"])
    assert overflow == "The harness's first prompt does not fit the context of 2,048 tokens."
    assert "absent-program" in broken
    assert f"Not measurable: m under toolcall. {overflow}" in report["notes"]
    assert report["row_means_pct"] == {"m": 100}
    with sqlite3.connect(tmp_path / "run/ledger.sqlite") as database:
        assert database.execute("SELECT harness FROM episodes").fetchall() == [("react",)]
    assert mhrl.make_report(tmp_path / "run") == report


def test_a_context_that_the_user_sets_holds_on_a_larger_server(evaluate):
    with fake_server(lambda request: reply(bash("ls"), 10 * len(request["messages"]))) as server:
        report = evaluate(f"[endpoints.m]\nurl = '{server.url}'\ncontext_tokens = 50")
    assert report["usage"][0]["calls"] == 2


def test_an_outage_in_an_episode_is_absorbed_or_quarantined_and_is_never_a_zero(evaluate):
    """The 404 is the paper's second failure."""
    failures = []

    def flaky(request):
        return failures.pop() if failures and len(request["messages"]) > 2 else solver(request)

    with fake_server(flaky) as server:
        failures += [None, error(503, "loading"), error(404, "registering")]
        assert rates(evaluate(endpoint=server.url)) == {("m", "react"): 100}
        failures += [error(503, "gone")] * 1000
        with pytest.raises(IntegrityError, match=r"(?s)1 of 2 graded.*HTTP 503"):
            evaluate("machine.outage_s = 0.2", endpoint=server.url, attempts=2)


@pytest.mark.parametrize(
    "failure",
    [
        error(500, f"Failed to parse input at pos 0: {FIX}"),
        (400, {"error": {"message": "Failed.", "code": "tool_use_failed", "failed_generation": FIX}}, {}),
    ],
    ids=["llama.cpp", "groq"],
)
def test_a_reply_that_the_server_cannot_parse_reaches_the_harness_and_is_not_resampled(evaluate, failure):
    with fake_server(lambda request: solver(request) if len(request["messages"]) > 2 else failure) as server:
        assert rates(evaluate(endpoint=server.url)) == {("m", "react"): 100}


def test_each_try_that_may_be_billed_counts_against_the_limit(evaluate):
    with fake_server(in_turn(error(503, "free"), None, error(504, "timed out"))) as server:
        config = f"[endpoints.m]\nurl = '{server.url}'\nprices = {{ input = 0, output = 1000 }}"
        with pytest.raises(Paused, match=r"\$0.0300 is spent"):
            evaluate(config, max_tokens=10, max_cost=0.035)
    assert len(server.requests) == 4


def test_an_episodes_token_budget_is_sent_as_a_limit(evaluate):
    with fake_server(solver) as server:
        evaluate(endpoint=server.url, max_episode_tokens=15)
    assert [request["max_tokens"] for request in server.requests[-2:]] == [15, 5]


def test_a_pair_that_has_made_episodes_is_never_ruled_out_later(evaluate):
    with fake_server(solver) as server:
        evaluate(endpoint=server.url)
        server.answer = lambda request: (
            error(400, "prompt is too long") if "calc" in str(request) else reply()
        )
        assert rates(evaluate(endpoint=server.url, attempts=2)) == {("m", "react"): 50}


def test_every_endpoint_is_probed_before_any_episode(evaluate):
    with fake_server(solver) as good, fake_server(in_turn(error(400, "no such field"))) as bad:
        config = f"endpoints.good.url = '{good.url}'\nendpoints.bad.url = '{bad.url}'"
        with pytest.raises(HostError, match="no such field"):
            evaluate(config, ["good", "bad"])
    assert all(len(request["messages"]) < 3 for request in good.requests)


def test_another_checkpoint_under_the_same_name_is_not_taken_for_the_first(evaluate):
    with fake_server(solver, [{"id": "m", "root": "/runs/a/step100"}]) as server:
        evaluate(endpoint=server.url)
        server.models = [{"id": "m", "root": "/runs/a/step200"}]
        with pytest.raises(InputError, match=r"when it was a/step100.*serves a/step200"):
            evaluate(endpoint=server.url)


@pytest.mark.parametrize(
    ("table", "options", "cause"),
    [
        ("url = 'localhost:8000'", {}, "should be a URL"),
        (f"url = 'http://me:{KEY}@127.0.0.1:9/v1'", {}, "holds a secret"),
        (f"url = 'http://127.0.0.1:9'\nkey_variable = '{KEY}'", {}, "not the key itself"),
        (f"url = 'http://127.0.0.1:9'\napi_key = '{KEY}'", {}, "Unknown key 'api_key'"),
        ("url = 'http://127.0.0.1:9'\nkey_variable = 'MHRL_UNSET'", {}, "MHRL_UNSET.*is not set"),
        ("url = 'http://127.0.0.1:9'\nextra.stream = true", {}, "extra cannot set 'stream'"),
        ("url = 'http://127.0.0.1:9'", {"max_cost": 5}, "needs the prices of 'm'"),
        ("url = 'http://127.0.0.1:9'", {"max_cost": float("nan")}, "amount of dollars"),
    ],
)
def test_a_bad_endpoint_is_refused_before_any_request_and_no_secret_is_repeated(
    evaluate, table, options, cause
):
    with pytest.raises(InputError, match=cause) as raised:
        evaluate(f"[endpoints.m]\n{table}", **options)
    assert KEY not in str(raised.value)
