"""Starting, finding and stopping vLLM. A scripted program stands in for it, and records how it was run."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from fake_server import fake_server
from helpers import qwen_template, save_tiny_model

from mhrl.engines.http import Replicas
from mhrl.engines.settings import EngineSettings, Serving
from mhrl.engines.vllm_servers import flags, replica_gpus, served_name, vllm_servers
from mhrl.errors import HostError, InputError, Paused
from mhrl.rollout.policy import model_policy
from mhrl.weights import find_weights

STAND_IN = f"""#!{sys.executable}
import json, os, subprocess, sys, time
sys.path.append({str(Path(__file__).parents[1])!r})
from fake_server import fake_server, reply
value = lambda flag: sys.argv[sys.argv.index(flag) + 1]
worker = subprocess.Popen(["sleep", "600"])
about = {{"pids": [os.getpid(), worker.pid], "argv": sys.argv[1:], "env": dict(os.environ)}}
models = [{{"id": value("--served-model-name")}}]
with fake_server(lambda request: reply(json.dumps(about)), models, int(value("--port"))):
    time.sleep(600)
"""
VLLM = EngineSettings(kind="vllm")


@pytest.fixture
def serving(tmp_path):
    (tmp_path / "vllm").write_text(STAND_IN)
    (tmp_path / "vllm").chmod(0o755)
    return Serving(vllm=str(tmp_path / "vllm"), vllm_args=["--enforce-eager"])


def about(server):
    def read(status, body):
        return json.loads(json.loads(body)["choices"][0]["message"]["content"])

    async def go():
        async with Replicas([server], 30).connect() as connection:
            return await connection.post({}, read)

    return asyncio.run(go())


def all_end(pids):
    def alive(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
        except OSError:
            return False

    deadline = time.monotonic() + 10
    while any(map(alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(alive, pids))


def test_each_replica_gets_its_gpus_and_the_flags_that_keep_tokens_true_and_all_end(
    tiny, serving, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    with vllm_servers(tiny, VLLM, serving.model_copy(update={"tensor_parallel": 2})) as servers:
        replicas = [about(server) for server in servers]
    assert [replica["env"]["CUDA_VISIBLE_DEVICES"] for replica in replicas] == ["4,5", "6,7"]
    command, variables = " ".join(replicas[0]["argv"]), replicas[0]["env"]
    assert command.startswith(f"serve {tiny.folder} --served-model-name mhrl-{tiny.key[:12]} --dtype float32")
    for part in (
        "--generation-config vllm",
        "--logprobs-mode processed_logprobs",
        "-size 2",
        "--host 127.0.0.1",
    ):
        assert part in command
    assert (variables["VLLM_NO_USAGE_STATS"], variables["VLLM_API_KEY"]) == ("1", "[key]")
    assert all_end([pid for replica in replicas for pid in replica["pids"]])


def test_a_server_that_dies_is_started_again(tiny, serving):
    with vllm_servers(tiny, VLLM, serving) as (server,):
        first = about(server)["pids"]
        os.kill(first[0], signal.SIGKILL)
        assert about(server)["pids"] != first
        assert all_end(first)


def test_no_server_outlives_a_driver_that_is_killed(tiny, serving):
    script = (
        f"import os, sys; sys.path[:0] = {[str(folder) for folder in Path(__file__).parents[:2]]}\n"
        "from test_vllm_servers import *\n"
        f"serving = Serving(vllm={serving.vllm!r})\n"
        f"with vllm_servers(find_weights({str(tiny.folder)!r}, Path()), VLLM, serving) as (server,):\n"
        "    print(about(server)['pids'], flush=True); os.kill(os.getpid(), 9)"
    )
    assert all_end(json.loads(subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE).stdout))


@pytest.mark.parametrize(
    ("program", "cause"), [("absent-vllm", "no program 'absent-vllm'"), ("sh", "(?s)did not start.*serve")]
)
def test_a_server_that_cannot_start_says_why(tiny, program, cause, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(HostError, match=cause), vllm_servers(tiny, VLLM, Serving(vllm=program)):
        pass


def test_the_parsers_follow_the_models_template(tiny, tmp_path):
    (save_tiny_model(tmp_path, []) / "chat_template.jinja").write_text(qwen_template())
    assert " ".join(flags(find_weights(str(tmp_path), tmp_path), VLLM)).endswith(
        "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3"
    )
    assert not any("parser" in flag for flag in flags(tiny, VLLM))


def test_gpus_are_positions_among_those_visible():
    assert replica_gpus(Serving(gpus=[2, 0]), ["a", "b", "c"]) == [["c"], ["a"]]
    assert replica_gpus(Serving(), []) == [[]]
    for serving in (Serving(gpus=[3]), Serving(gpus=[0, 0]), Serving(tensor_parallel=2)):
        with pytest.raises(InputError, match="machine"):
            replica_gpus(serving, ["a", "b", "c"])


def test_only_the_users_servers_that_hold_the_weights_are_used(tiny):
    def find():
        with vllm_servers(tiny, VLLM, Serving(servers=[one.url, two.url])) as servers:
            return [(server.url, server.model) for server in servers]

    other = {"id": "policy", "root": "another/model", "max_model_len": 2048}
    with fake_server(None, [other]) as one, fake_server(None, [other | {"root": str(tiny.folder)}]) as two:
        assert find() == [(two.url, "policy")]
        two.models = [other | {"id": served_name(tiny), "max_model_len": 1024}]
        with pytest.raises(InputError, match="a context of 1024 tokens, and the study one of 2048"):
            find()
        two.models = [other]
        with pytest.raises(Paused, match=f"vllm serve {tiny.folder} --served-model-name"):
            find()


def test_a_servers_own_version_is_noted(tiny):
    noted = []
    with fake_server(None, [{"id": served_name(tiny), "max_model_len": 2048}]) as server:
        policy = model_policy(tiny, VLLM, Serving(servers=[server.url]), lambda *pin: noted.append(pin))
        with policy.start():
            assert noted == [("vLLM", "0.1.2")]
