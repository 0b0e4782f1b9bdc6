"""One rank of a job: `python -m mhrl.training.rank FOLDER`, with the variables that torchrun sets."""

import fcntl
import json
import os
import pickle
import sys
import threading
from datetime import timedelta
from pathlib import Path

lazy import torch
lazy import torch.distributed as distributed

from mhrl.errors import InputError, MhrlError
from mhrl.files import write_atomically
from mhrl.progress import silent
lazy from mhrl.training.group import Group
lazy from mhrl.training.trainer import train

JOB, PROGRESS, ERROR = "job", "progress", "error"
_LONGEST_WAIT = timedelta(hours=1)
"""For another rank, which may be loading or saving the whole model."""


def main(meeting: Path) -> None:
    def progress(*line: object, **_: object) -> None:
        with (meeting / PROGRESS).open("a") as file:
            file.write(json.dumps(line) + "\n")

    with (meeting / JOB).open("rb") as file:
        threading.Thread(target=_end_with_driver, args=[os.dup(file.fileno())], daemon=True).start()
        folder, out, job = pickle.load(file)
    os.chdir(folder)
    try:
        group = _join(meeting)
        train(pickle.loads(job), group, out, progress if group.leads else silent)
    except MhrlError as error:
        write_atomically(meeting / ERROR, pickle.dumps(error))
        os._exit(error.exit_code)
    group.wait()
    distributed.destroy_process_group()


def _join(meeting: Path) -> Group:
    try:
        rank, size, local = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    except KeyError as error:
        raise InputError(f"machine.launcher has to set {error} for each rank, as torchrun does.") from error
    device = torch.device("cuda", local) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    store = distributed.FileStore(str(meeting / "store"), size)  # type: ignore[attr-defined]
    store.set_timeout(_LONGEST_WAIT)
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_LONGEST_WAIT)
    return Group(device, rank, size)


def _end_with_driver(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    print(
        "The run has ended, or this disk's locks do not reach between machines.", file=sys.stderr, flush=True
    )
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
