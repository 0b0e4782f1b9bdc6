"""The vLLM servers for one set of weights: started and stopped here, or found among the user's."""

import asyncio
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mhrl.engines.http import Server, read_key
from mhrl.engines.settings import EngineSettings, Serving, gpu_positions
from mhrl.errors import HostError, InputError, Paused
from mhrl.loop import block_on
from mhrl.weights import Weights, chat_template, tool_format

_START_SECONDS = 1800
_RESTARTS = 3
_QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def served_name(weights: Weights) -> str:
    """Each checkpoint has its own, so no server can answer for another."""
    return f"mhrl-{weights.key[:12]}"


def flags(weights: Weights, engine: EngineSettings) -> list[str]:
    """vLLM would otherwise sample by the model's generation config, and give untempered probabilities."""
    form = tool_format(weights.folder)
    return [
        *(str(weights.folder.absolute()), "--served-model-name", served_name(weights)),
        *("--dtype", "float32" if weights.precision == "fp32" else "bfloat16"),
        *("--max-model-len", str(engine.context_of(weights.folder))),
        *("--generation-config", "vllm", "--logprobs-mode", "processed_logprobs"),
        *(["--enable-auto-tool-choice", "--tool-call-parser", form] if form else []),
        *(["--reasoning-parser", "qwen3"] if "<think>" in chat_template(weights.folder) else []),
        *engine.args,
    ]


@contextmanager
def vllm_servers(weights: Weights, engine: EngineSettings, serving: Serving) -> Iterator[list[Server]]:
    if serving.servers:
        yield block_on(_find(weights, engine, serving))
        return
    search = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    if not (program := shutil.which(os.path.expanduser(serving.vllm), path=search)):
        raise HostError(f"There is no program {serving.vllm!r}. Install vLLM, or name it in machine.vllm.")
    parallel = ["--tensor-parallel-size", str(serving.tensor_parallel)]
    command = [program, "serve", *flags(weights, engine), *parallel, *serving.vllm_args]
    with ExitStack() as stack:
        processes = [
            stack.enter_context(_Process(command, served_name(weights), gpus).running())
            for gpus in replica_gpus(serving, _visible_gpus())
        ]
        for process in processes:
            block_on(process.until_listed())
        yield [process.server for process in processes]


def replica_gpus(serving: Serving, visible: list[str]) -> list[list[str]]:
    """With no GPU there is one replica, for a build of vLLM that needs none."""
    positions, size = gpu_positions(serving.gpus, len(visible)), serving.tensor_parallel
    if len(positions) % size:
        raise InputError(f"machine.tensor_parallel is {size}, which does not divide {len(positions)} GPUs.")
    chosen = [visible[position] for position in positions]
    return [chosen[start : start + size] for start in range(0, len(chosen), size)] or [[]]


def _visible_gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in listed.replace(" ", "").split(",") if name not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    found = subprocess.run(query, capture_output=True, text=True, check=False)
    return [] if found.returncode else found.stdout.split()


class _Process:
    """It listens on loopback, behind a key that keeps out the node's other users."""

    def __init__(self, command: list[str], name: str, gpus: list[str]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.server = Server(f"http://127.0.0.1:{port}/v1", name, secrets.token_hex(16), self._revive)
        self._command = [*command, "--host", "127.0.0.1", "--port", str(port)]
        devices = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}
        self._variables = {**os.environ, **_QUIET, **devices, "VLLM_API_KEY": self.server.key}
        self._starts, self._keep_log = 0, False

    @contextmanager
    def running(self) -> Iterator[_Process]:
        with tempfile.NamedTemporaryFile(prefix="mhrl-vllm-", suffix=".log", delete=False) as self._log:
            self._start()
            try:
                yield self
            finally:
                self._stop()
                if not self._keep_log:
                    os.unlink(self._log.name)

    async def until_listed(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not any(model.get("id") == self.server.model for model in await self.server.listing()):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise self._failure("did not start")
            await asyncio.sleep(0.25)

    def _start(self) -> None:
        self._starts += 1
        self._process = subprocess.Popen(
            self._command,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            env=self._variables,
            start_new_session=True,
        )
        # The pipe closes even if we are killed, and then vLLM must not go on holding its GPUs.
        script = f"read -r line; kill -9 -{self._process.pid} 2>/dev/null"
        self._watch = subprocess.Popen(
            ["/bin/sh", "-c", script], stdin=subprocess.PIPE, start_new_session=True
        )

    def _stop(self) -> None:
        try:
            self._process.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
        finally:
            self._watch.communicate()
            self._process.wait()

    def _revive(self) -> None:
        if self._process.poll() is not None:
            if self._starts > _RESTARTS:
                raise self._failure(f"died {self._starts} times")
            self._stop()
            self._start()

    def _failure(self, what: str) -> HostError:
        self._keep_log = True
        lines = (
            Path(self._log.name).read_text(errors="replace").replace(self.server.key, "[key]").splitlines()
        )
        end = "\n".join(lines[-15:])
        return HostError(f"vLLM {what}. Its log, {self._log.name}, ends:\n{end}")


async def _find(weights: Weights, engine: EngineSettings, serving: Serving) -> list[Server]:
    """The user's servers that hold `weights`. One that is down is waited for, as it may still be loading."""
    key, context = read_key(serving.servers_key_variable), engine.context_of(weights.folder)
    places, deadline = {weights.name, str(weights.folder.absolute())}, time.monotonic() + serving.outage_s
    while True:
        listings = await asyncio.gather(*(Server(url, "", key).listing() for url in serving.servers))
        if all(listings) or time.monotonic() > deadline:
            break
        await asyncio.sleep(1)
    found = {
        url: model
        for url, listing in zip(serving.servers, listings, strict=True)
        for model in listing
        if model.get("id") == served_name(weights)
        or str(model.get("root", model.get("id"))).rstrip("/") in places
    }
    if not found:
        raise Paused(
            f"None of machine.servers lists the model {weights.name}. Start this on each, then run again:\n"
            f"  vllm serve {shlex.join(flags(weights, engine))}"
        )
    for url, model in found.items():
        if (size := model.get("max_model_len")) != context:
            raise InputError(
                f"{url} has a context of {size} tokens, and the study one of {context}. "
                "Change its --max-model-len, or engine.context_tokens."
            )
    return [Server(url, model["id"], key) for url, model in found.items()]
