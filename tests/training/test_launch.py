"""Resuming, carrying on between rounds, and several ranks. Each must end where one unbroken process does."""

import os
import pickle
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import manifest_of, stock_logprobs, stock_model
from polars.testing import assert_frame_equal
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_jobs import TEMPERATURE, job_of, record_of, run, steps_of, weights_of

from mhrl.errors import HostError, InputError, IntegrityError
from mhrl.training.settings import Placement

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these ranks and exact sums are a CPU's")
OFTEN = {"resume_every_s": 0}


def stop_before(number):
    def progress(label, done, total):
        if label.startswith("train") and done == number:
            raise KeyboardInterrupt

    return progress


def assert_alike(one, other, start, tolerance=1e-4):
    """By how far the weights moved, which is a stricter test than by the weights."""
    moved, also = (weights_of(folder) - weights_of(start.folder) for folder in (one, other))
    assert (moved - also).norm() / moved.norm() < tolerance
    figures = [steps_of(folder).drop("tokens_per_s") for folder in (one, other)]
    assert_frame_equal(*figures, rel_tol=10 * tolerance, abs_tol=tolerance)


@pytest.mark.parametrize(("precision", "settings"), [("fp32", {}), ("bf16", {"lora_rank": 2})])
def test_an_interrupted_job_resumes_to_the_same_weights_from_its_only_resume_point(
    tiny, manifest, tmp_path, precision, settings
):
    start = replace(tiny, precision=precision)
    job = job_of(start, manifest, tmp_path, machine=OFTEN, learning_rate=1e-3, step_tokens=1, **settings)
    unbroken, resumed = run(replace(job, key="unbroken", placement=Placement())), []
    with pytest.raises(KeyboardInterrupt):
        run(job, stop_before(5))
    assert [point.name for point in (tmp_path / "resume/out").iterdir()] == ["4"]
    assert [folder.name for folder in (tmp_path / "checkpoints").iterdir()] == ["unbroken"]
    out = run(job, lambda label, done, total: resumed.append(done))
    assert resumed == [4, 5, 6, 7, 8]
    assert torch.equal(weights_of(out), weights_of(unbroken))
    assert record_of(out) == record_of(unbroken)
    assert [each.step for each in EventAccumulator(str(job.tensorboard)).Reload().Scalars("kl")] == [
        *range(1, 9)
    ]


def test_a_damaged_resume_point_is_named(tiny, manifest, tmp_path):
    job = job_of(tiny, manifest, tmp_path, machine=OFTEN)
    with pytest.raises(KeyboardInterrupt):
        run(job, stop_before(2))
    next(tmp_path.glob("resume/out/1/*.distcp")).write_bytes(b"cut short")
    with pytest.raises(IntegrityError, match="resume/out/1 cannot be read"):
        run(job)


def test_a_later_round_carries_the_optimizer_on_and_holds_to_the_first_start(
    tiny, episodes, manifest, tmp_path
):
    """With no advantage in its last steps, a job does not depend on whose log-probabilities were recorded."""
    job = job_of(tiny, manifest, tmp_path, learning_rate=1e-3, step_tokens=1, kl=1.0)
    job.advantages[manifest.calls[[call for step in job.steps[4:] for call in step]]["row"]] = 0
    first = replace(job, key="first", steps=job.steps[:4], rounds=2)
    model = stock_model(run(first))

    def anew(call):
        return replace(call, logprobs=stock_logprobs(model, call, TEMPERATURE).detach().numpy())

    again = manifest_of(
        [(*about, list(map(anew, calls))) for *about, calls in episodes], "first", TEMPERATURE
    )
    second = replace(first, key="second", steps=job.steps[4:], earlier=("first",))
    with pytest.raises(IntegrityError, match="disagree about the same weights"):
        run(second)
    out, unbroken = run(replace(second, key="anew", manifest=again)), run(job)
    assert torch.equal(weights_of(out), weights_of(unbroken))
    assert steps_of(out)["kl"].to_list() == steps_of(unbroken)["kl"].to_list()
    assert (steps_of(out)["mean_ratio"][4], record_of(out)["ess"]) == pytest.approx((1, 1), abs=1e-4)
    with pytest.raises(IntegrityError, match=r"state from the round before is gone.*checkpoints/lost"):
        run(replace(second, earlier=("lost",)))


def ranks_of(folder):
    mark, found = str(folder / ".ranks").encode(), []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += [int(path.parent.name)] * (mark in path.read_bytes())
    return found


def test_two_ranks_end_with_a_killed_driver_and_resume_to_the_weights_of_one(tiny, manifest, tmp_path):
    machine = {"ranks": 2, "micro_batch_tokens": 40, **OFTEN}
    job = job_of(tiny, manifest, tmp_path / "two", machine=machine, learning_rate=1e-3, step_tokens=1)
    job = replace(job, steps=[*job.steps, [0]])  # One rank has nothing to do in the last step.
    script = "import pickle, sys, mhrl.training.launch as m; m.run_job(*pickle.load(sys.stdin.buffer))"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
    ) as driver:
        driver.stdin.write(pickle.dumps((job, None, print)))
        driver.stdin.close()
        while not list(job.run.glob("resume/out/[2-9]")):
            assert driver.poll() is None
            time.sleep(0.01)
        assert len(ranks_of(job.run)) == 2
        driver.kill()
    deadline = time.monotonic() + 10
    while ranks_of(job.run):
        assert time.monotonic() < deadline
    assert not (job.run / "checkpoints/out").exists()
    alone, done = replace(job, placement=Placement()), []
    unbroken = run(replace(alone, run=tmp_path / "one"))
    assert_alike(run(replace(alone, run=shutil.copytree(job.run, tmp_path / "copy"))), unbroken, tiny)
    assert_alike(run(job, lambda label, step, total: done.append(step)), unbroken, tiny)
    assert done[0] >= 2
    assert done[-1] == 9
    assert not (job.run / ".ranks").exists()


@pytest.mark.slow
def test_two_torchrun_nodes_train_lora_in_bf16_as_one_process_does(tiny, manifest, sandbox, tmp_path):
    """torchrun listens on every interface, so both nodes run in a network of their own."""
    torchrun = shlex.join([sys.executable, "-m", "torch.distributed.run"])
    node = f"{torchrun} --nnodes 2 --master-addr 127.0.0.1 --node-rank"
    both = f'{node} 1 "$@" & {node} 0 "$@" && wait $!'
    private = [
        sandbox.runtime.program,
        "--dev-bind",
        "/",
        "/",
        "--unshare-net",
        "--setenv",
        "GLOO_SOCKET_IFNAME",
        "lo",
    ]
    start, machine = replace(tiny, precision="bf16"), {"launcher": [*private, "sh", "-c", both, "sh"]}
    job = job_of(start, manifest, tmp_path / "two", machine=machine, learning_rate=1e-4, lora_rank=2)
    assert_alike(run(job), run(replace(job, placement=Placement(), run=tmp_path / "one")), tiny, 0.05)


@pytest.mark.slow
def test_ranks_with_unlike_memory_still_cut_each_step_alike(tiny, manifest, tmp_path):
    (tmp_path / "unlike.py").write_text(
        "import os, pathlib, sys\nfrom mhrl.training import memory, rank\n"
        "memory._CPU_ROOM = 10_000_000 * int(os.environ['RANK']) + 1\nrank.main(pathlib.Path(sys.argv[-1]))"
    )
    program = shlex.join([sys.executable, f"{tmp_path}/unlike.py"])
    rank = f"WORLD_SIZE=2 LOCAL_RANK=0 GLOO_SOCKET_IFNAME=lo {program}"
    machine = {"launcher": ["sh", "-c", f'RANK=1 {rank} "$@" & RANK=0 {rank} "$@" && wait $!', "sh"]}
    job = job_of(tiny, manifest, tmp_path / "two", machine=machine, learning_rate=1e-3)
    assert_alike(run(job), run(replace(job, placement=Placement(), run=tmp_path / "one")), tiny)


@pytest.mark.slow
def test_an_error_in_a_rank_reaches_the_user_as_it_is(tiny, episodes, tmp_path):
    with pytest.raises(IntegrityError, match="disagree about the same weights"):
        run(job_of(tiny, manifest_of(episodes, tiny.key), tmp_path, machine={"ranks": 2}))
    assert not ranks_of(tmp_path)


@pytest.mark.parametrize(
    ("launcher", "error", "cause"),
    [
        (["no-such-launcher"], InputError, "machine.launcher cannot start"),
        (["sh", "-c", "echo no nodes; exit 3"], HostError, "ended with 3. Their log ends:\nno nodes"),
        (["true"], HostError, "ended with 0"),
        ([sys.executable], InputError, "has to set 'RANK'"),
    ],
)
def test_a_launcher_that_fails_is_explained(tiny, manifest, tmp_path, launcher, error, cause):
    with pytest.raises(error, match=cause):
        run(job_of(tiny, manifest, tmp_path, machine={"launcher": launcher}))
    assert not os.listdir(tmp_path / "checkpoints")
