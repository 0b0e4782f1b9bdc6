import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import containers
import pytest
from helpers import calc_task, save_tiny_model
from hypothesis import HealthCheck, settings
from playwright.sync_api import sync_playwright

from mhrl.gateway.settings import EpisodeSettings
from mhrl.harnesses.registry import get_harness
from mhrl.loop import block_on
from mhrl.oracle.oracle import Oracle, OracleSettings
from mhrl.progress import silent
from mhrl.rollout.episode import roll_out
from mhrl.rollout.roster import admit
from mhrl.sandbox import scratch, tools
from mhrl.sandbox.host import Host, open_sandbox
from mhrl.sandbox.limits import Limits
from mhrl.weights import find_weights

if "PYTEST_XDIST_WORKER" in os.environ:  # The other workers have the other cores.
    os.environ["OMP_NUM_THREADS"] = "1"

LIMITS = Limits(memory_gib=1, disk_gib=0.1, processes=64, output_mib=8)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    if not os.environ.get("MHRL_TEST_DATA"):
        pytest.skip("MHRL_TEST_DATA does not name the folder of public test data")
    return Path(os.environ["MHRL_TEST_DATA"]).absolute()


@pytest.fixture(scope="session")
def sandbox():
    with open_sandbox(LIMITS, Host()) as opened:
        yield opened


def require(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")


@pytest.fixture(scope="module")
def browser():
    """Chromium. While it is open, playwright's loop counts as running in this thread and `asyncio.run` fails,
    so it is closed after each module.
    """
    require("chromium")
    quiet = ["background-networking", "component-update", "sync", "quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[f"--disable-{name}" for name in quiet]
        )


@contextmanager
def short_folder():
    """The engines make sockets in it, whose paths have a limit."""
    folder = Path(tempfile.mkdtemp())
    try:
        yield folder
    finally:
        scratch.remove(folder)


@pytest.fixture(scope="session")
def registry():
    require("docker-registry")
    with short_folder() as folder, containers.registry(folder) as host:
        yield host


@pytest.fixture(scope="session")
def docker():
    """As root, an engine of the tests' own. Otherwise the one that DOCKER_HOST names."""
    if os.getuid() != 0:
        yield os.environ.get("DOCKER_HOST") or pytest.skip("DOCKER_HOST does not name an engine")
        return
    require("dockerd")
    with short_folder() as folder, containers.docker_engine(folder, group="65534") as address:
        folder.chmod(0o755)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("DOCKER_HOST", address)
            yield address


@pytest.fixture(
    scope="session",
    params=[
        "bubblewrap",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("docker", "podman", "apptainer")),
    ],
)
def any_sandbox(request):
    """Each runtime in turn."""
    with short_folder() as folder, pytest.MonkeyPatch.context() as patch:
        if request.param == "docker":
            request.getfixturevalue("docker")
        elif request.param == "podman":
            require("podman")
            for name, value in containers.podman_settings(folder).items():
                patch.setenv(name, value)
        elif request.param == "apptainer":
            patch.setenv("PATH", f"{os.environ['PATH']}:{tools.program('apptainer', '=1.4')}/bin")
        with open_sandbox(LIMITS, Host(runtime=request.param)) as opened:
            yield opened


@pytest.fixture(scope="session")
def oracle(sandbox):
    return Oracle(sandbox, OracleSettings(timeout_s=60, admission_runs=1))


@pytest.fixture(scope="session")
def admitted(oracle):
    def admit_one(task, by=oracle):
        roster = admit([task], by, silent, "")
        assert not roster.excluded
        return roster.admitted[0]

    return admit_one


@pytest.fixture(scope="session")
def calc(admitted):
    return admitted(calc_task())


@pytest.fixture(scope="session")
def grade(oracle, calc):
    return lambda patch, on=calc: block_on(oracle.grade(on, patch))


@pytest.fixture(scope="session")
def play(sandbox, calc):
    """Runs one real episode."""

    def run(harness, engine, on=calc, **settings):
        harness = get_harness(harness) if isinstance(harness, str) else harness
        mounts = harness.install(sandbox)
        return block_on(roll_out(sandbox, harness, mounts, on, engine, EpisodeSettings(**settings), "seed"))

    return run


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random Qwen3 whose words are w0 to w39."""
    folder = save_tiny_model(tmp_path_factory.mktemp("tiny"), [f"w{number}" for number in range(40)])
    return find_weights(str(folder), folder, "fp32")
