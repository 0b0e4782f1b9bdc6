"""Runs a job to its checkpoint: in this process, or on ranks that are started here or by a launcher.

The ranks and the driver meet only in a folder of the run, which every machine can see.
"""

import fcntl
import json
import os
import pickle
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from mhrl.engines.settings import gpu_positions
from mhrl.errors import HostError, InputError
from mhrl.files import staged_folder
from mhrl.models import release_memory
from mhrl.progress import Progress
from mhrl.training.group import Group
from mhrl.training.job import RECORD_FILE, Job, checkpoint_folder
from mhrl.training.rank import ERROR, JOB, PROGRESS
from mhrl.training.settings import Placement
from mhrl.training.trainer import train

_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def run_job(job: Job, gpus: list[int] | None, progress: Progress) -> None:
    """`gpus` are positions among the visible GPUs, by default all of them."""
    devices = local_devices(job.placement, gpus)
    for left in job.run.glob("checkpoints/.*.partial"):  # By a run that was killed.
        shutil.rmtree(left, ignore_errors=True)
    for left in job.run.glob("references/.*.partial"):
        left.unlink()
    with staged_folder(checkpoint_folder(job.run, job.key)) as out:
        if len(devices) == 1:
            with torch.cuda.device(devices[0] if torch.cuda.is_available() else -1):
                device = (
                    torch.device("cuda", devices[0]) if torch.cuda.is_available() else torch.device("cpu")
                )
                train(job, Group(device), out, progress)
            release_memory()  # vLLM needs the GPU next.
            return
        shutil.rmtree(parent := job.run / ".ranks", ignore_errors=True)
        parent.mkdir()
        with TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as name:
            _supervise(job, devices, out, Path(name).absolute(), progress)
        shutil.rmtree(parent, ignore_errors=True)


def local_devices(placement: Placement, gpus: list[int] | None) -> list[int]:
    """One for each rank that is started here."""
    if placement.launcher:
        return []
    ranks = placement.ranks
    if not (visible := torch.cuda.device_count()):
        return list(range(ranks or 1))
    chosen = gpu_positions(gpus, visible)
    if (ranks or 0) > len(chosen):
        raise InputError(f"machine.ranks is {ranks}, but each rank needs one of the {len(chosen)} GPUs.")
    return chosen[:ranks]


def _supervise(job: Job, devices: list[int], out: Path, meeting: Path, progress: Progress) -> None:
    with ExitStack() as stack:
        log = stack.enter_context((meeting / "log").open("ab"))
        (meeting / PROGRESS).touch()
        file = stack.enter_context((meeting / JOB).open("wb"))
        pickle.dump((Path.cwd(), out, pickle.dumps(job)), file)
        file.flush()
        fcntl.flock(file, fcntl.LOCK_EX)  # A rank ends when this is released, as it is if we are killed.
        processes = []
        for command, variables in _commands(job.placement.launcher, devices):
            try:
                process = subprocess.Popen(
                    [*command, "-m", "mhrl.training.rank", str(meeting)],
                    env=os.environ | variables,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                raise InputError(f"machine.launcher cannot start: {error}") from error
            stack.callback(_stop, process)
            processes.append(process)
        _follow(processes, meeting, progress)
    if (meeting / ERROR).exists():
        raise pickle.loads((meeting / ERROR).read_bytes())
    if any(process.returncode for process in processes) or not (out / RECORD_FILE).exists():
        lines = (meeting / "log").read_text(errors="replace").splitlines()
        codes = ", ".join(str(process.returncode) for process in processes)
        raise HostError(
            f"{job.label}: the ranks ended with {codes}. Their log ends:\n" + "\n".join(lines[-40:])
        )


def _commands(launcher: list[str], devices: list[int]) -> list[tuple[list[str], dict[str, str]]]:
    if launcher:
        return [(launcher, {})]
    threads = max(1, (os.process_cpu_count() or 1) // len(devices))
    common = _LOOPBACK | {"WORLD_SIZE": str(len(devices)), "OMP_NUM_THREADS": str(threads)}
    return [
        ([sys.executable, "-P"], common | {"RANK": str(rank), "LOCAL_RANK": str(device)})
        for rank, device in enumerate(devices)
    ]


def _follow(processes: list[subprocess.Popen[bytes]], meeting: Path, progress: Progress) -> None:
    """Pass the leader's progress on, until every rank has ended or one has failed."""
    seen = 0
    while True:
        codes = [process.poll() for process in processes]
        with (meeting / PROGRESS).open("rb") as file:  # NFS shows new lines only to a new reader.
            file.seek(seen)
            for line in file.read().split(b"\n")[:-1]:
                progress(*json.loads(line))
                seen += len(line) + 1
        if any(codes) or None not in codes:
            return
        time.sleep(0.1)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
