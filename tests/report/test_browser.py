import http.client
import os
import signal
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from urllib.parse import urlencode, urlsplit

import pytest
from sample_run import LATIN_1, MARKUP, ODD_ARM, ODD_TASK, add, make_run, say

from mhrl.episode import Call, Verdict
from mhrl.errors import InputError
from mhrl.report.browser.pages import Pages
from mhrl.report.browser.server import serve
from mhrl.store.ledger import Planned, open_ledger

STAR = {"stage": "evaluate", "arm": "base", "harness": "a", "task": ODD_TASK, "attempt": 0}
SERVE = """import pathlib, sys
from mhrl.report.browser.server import serve
serve(pathlib.Path(sys.argv[1]), 0, lambda address: print(address, flush=True))"""


@contextmanager
def serving(folder):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SERVE, folder], text=True, **pipes) as process:
        try:
            yield process, process.stdout.readline().strip() or pytest.fail(process.stderr.read())
        finally:
            process.kill()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("sample") / "run")


@pytest.fixture(scope="module")
def site(run):
    with serving(run) as (_, address):
        yield address


@pytest.fixture
def page(browser, site):
    with closing(browser.new_page()) as opened:
        opened.set_default_timeout(10_000)
        opened.goto(site)
        yield opened


def get(site, path, **headers):
    with closing(http.client.HTTPConnection(urlsplit(site).netloc)) as connection:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.headers, response.read()


def follow(page, name):
    with page.expect_navigation():
        page.get_by_role("link", name=name).first.click()


def test_a_cell_leads_to_an_episode_and_all_that_is_known_of_it(page):
    assert page.locator("td").first.inner_text().split() == ["33.3%", "2", "of", "6"]
    assert page.locator("td").count() == page.locator("td > a").count() == 14
    follow(page, "2 of 6")
    assert page.locator("tbody tr").count() == 6
    follow(page, ODD_TASK)
    assert page.inner_text("h1") == f"{ODD_TASK}, attempt 0"
    assert page.locator(".actions a").all_inner_texts() == ["search", "other", "edit+submit"]
    assert page.locator(".call").count() == 5
    shown = page.inner_text("main")
    for once in ("Be brief.", "Read it first.", "Looking.", '{"cmd": ', "History rewritten", "not delivered"):
        assert shown.count(once) == 1
    assert "Summarise." not in shown
    page.get_by_text("side call").click()
    assert "Summarise." in page.inner_text("#call3")
    assert page.inner_text(".added").strip() == "+    return a + b  # caf\\xe9"
    assert page.inner_text("#failing") == "test_hidden.py::test_add"
    assert page.inner_text("#failures") == "The engine is down."
    assert page.locator(".log").all_inner_texts() == [f"FAILED test_add {MARKUP}", "harness says"]
    follow(page, "whole prompt")
    follow(page, "Next")
    assert page.locator(".role").all_inner_texts() == ["system", "user", "assistant", "tool", "assistant"]


def test_model_output_stays_text_and_the_page_asks_for_nothing_else(page, site):
    asked, complaints = [], []
    page.on("request", lambda request: asked.append(urlsplit(request.url).path))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(f"{site}episode?{urlencode(STAR)}")
    assert page.inner_text("#call5 .reply pre") == f"Done. {MARKUP}\\u202e"
    assert page.locator("script, img, i").count() == 0
    assert (asked, complaints) == (["/episode", "/style.css"], [])


def test_filters_combine_and_keep_the_cell(page):
    follow(page, ODD_ARM)
    assert (page.inner_text("h1"), page.locator("tbody tr").count()) == (ODD_ARM, 18)
    follow(page, "pending")
    page.get_by_label("Task").fill("T1")
    with page.expect_navigation():
        page.get_by_role("button").click()
    assert page.locator("tbody th").all_inner_texts() == ["t1", "t1"]
    follow(page, "t1")
    assert "This episode has not run." in page.inner_text("main")


def test_an_episode_shows_its_advantage_under_each_arm(page, site):
    page.goto(f"{site}episode?task=split&harness=b")
    rows = [row.split() for row in page.locator("#advantages tbody tr").all_inner_texts()]
    assert rows == [["within", "within", "17", "0"], ["cross", "cross", "17", "−1.0000"]]
    page.goto(f"{site}episode?task=easy")
    assert "No arm replayed this episode" in page.inner_text("main")


def test_no_page_is_wider_than_a_phone(page, site):
    page.set_viewport_size({"width": 360, "height": 700})
    for path in ("", "episodes", f"episode?{urlencode(STAR)}", f"call?{urlencode(STAR)}"):
        page.goto(site + path)
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_patch_is_served_byte_for_byte_and_never_as_a_page(site):
    status, headers, body = get(site, f"/text?{urlencode(STAR)}&part=patch")
    assert (status, body, headers.get_content_type()) == (200, LATIN_1, "text/plain")
    assert headers["X-Content-Type-Options"] == "nosniff"
    assert headers["Content-Security-Policy"].startswith("default-src 'none';")


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:1234", 200), ("[::1]", 200), ("site.test", 403), ("localhost.site.test:80", 403), ("", 403)],
)
def test_only_the_names_of_loopback_are_answered(site, host, status):
    assert get(site, "/", Host=host)[0] == status


@pytest.mark.parametrize(
    "path",
    [
        "/../ledger.sqlite",
        "/episodes?seed=x",
        "/episodes?page=0",
        "/episodes?page=%C2%B2",
        "/episode?task=%ff%00",
        "/call?task=mixed&call=4",
        "/text?task=mixed&part=other",
        f"/text?{urlencode({'arm': ODD_ARM, 'harness': 'b', 'part': 'patch'})}",
    ],
)
def test_a_wrong_address_gets_a_page_that_says_so(site, path):
    status, _, body = get(site, path)
    assert status == 404
    assert b"Nothing to show" in body


def test_ctrl_c_ends_the_server_quietly(run):
    with serving(run) as (process, address):
        assert address.startswith("http://127.0.0.1:")
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=10), process.returncode) == (("", ""), 0)


def test_a_taken_port_or_a_wrong_folder_is_explained(run):
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(InputError, match="is taken"):
        serve(run, other.getsockname()[1], print)
    with pytest.raises(InputError, match="not a run folder"):
        serve(run.parent, 0, print)


def test_a_running_study_is_followed_and_paged(tmp_path, monkeypatch):
    monkeypatch.setattr("mhrl.report.browser.index._REST", 0)
    plan = [Planned("evaluate", "m", None, "h", f"task{number}", 0, str(number)) for number in range(250)]
    with open_ledger(tmp_path, write=True) as ledger:
        pages = Pages(tmp_path)
        assert b"has not finished" in pages.matrix({})
        ledger.set_plan(plan)
        add(ledger, plan[0], Verdict.RESOLVED)
        os.utime(tmp_path / "ledger.sqlite", (1, 1))  # The clock of a file system can be coarse.
    assert b"249 not graded" in pages.matrix({})
    listed = [pages.episodes({"page": number}).count(b'scope="row"') for number in "1239"]
    assert listed == [100, 100, 50, 50]


def test_a_long_message_is_cut_on_the_episodes_page_and_whole_on_its_calls(tmp_path):
    text = "start" + "x" * 50_000 + "middle" + "x" * 50_000 + "end"
    planned = Planned("evaluate", "m", None, "h", "t", 0, "key")
    with open_ledger(tmp_path, write=True) as ledger:
        ledger.set_plan([planned])
        add(ledger, planned, Verdict.RESOLVED, [Call([say("user", text)], say("assistant", ""), None)])
    episode = Pages(tmp_path).episode({}).decode()
    assert all(part in episode for part in ("startx", "94,014 more characters", "xend"))
    assert "middle" not in episode
    assert text in Pages(tmp_path).call({}).decode()
