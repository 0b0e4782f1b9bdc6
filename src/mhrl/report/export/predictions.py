"""SWE-bench predictions.

The official harness keeps one prediction per instance id, and reuses its logs for a model name that it has
seen. So each arm, seed, harness and attempt is a file, with a model name of its own.
"""

import json
from itertools import groupby

from mhrl.errors import InputError
from mhrl.files import staged_file
from mhrl.report.export.job import Job, Row, Written, cell_name
from mhrl.report.text import count

_MODEL = ("arm", "seed", "harness", "attempt")


def write(job: Job) -> Written:
    episodes = job.rollouts().sort(_MODEL, maintain_order=True)
    files, single, undecodable = episodes.n_unique(_MODEL), job.out.suffix == ".jsonl", 0
    if job.out.suffix == ".json":
        raise InputError(f"Predictions are JSON Lines. Name a folder, or {job.out.with_suffix('.jsonl')}.")
    if single and files > 1:
        options = ", ".join(f"--{name}" for name in _MODEL if episodes[name].n_unique() > 1)
        raise InputError(
            f"These episodes make {files} files, as SWE-bench takes one patch per task from a file. "
            f"Name a folder with --out, or choose one with {options}."
        )
    with staged_file(job.out) if single else job.folder() as place:
        for model, rows in groupby(job.each(episodes), _model):
            with (place if single else place / f"{model}.jsonl").open("x") as file:
                for row in rows:
                    raw = job.run.ledger.patch(row["episode"])
                    patch = raw.decode(errors="surrogateescape")
                    undecodable += patch.encode(errors="replace") != raw
                    line = {"instance_id": row["task"], "model_name_or_path": model, "model_patch": patch}
                    print(json.dumps(line), file=file)
    if undecodable:
        job.notes.append(
            f"Not UTF-8: the patch of {count(undecodable, 'episode')}. Its other bytes are written as "
            "\\udc80 to \\udcff, which `mhrl grade` reads and SWE-bench's own harness reports as an error."
        )
    return Written(len(episodes), "prediction", files)


def _model(row: Row) -> str:
    return f"{cell_name(row)}+attempt{row['attempt']}"
