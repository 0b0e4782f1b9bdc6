"""Token records as Parquet: one row per trained call, with its episode's advantage under each arm."""

from collections.abc import Iterator
from functools import cache

import polars as pl

from mhrl.errors import InputError
from mhrl.files import staged_file
from mhrl.report.export.job import Job, Written
from mhrl.store.manifest import Manifest, load_manifest
from mhrl.store.run import COLLECT

_ABOUT = ("episode", "task", "harness", "attempt", "reward")
_LISTS = {"prompt_ids": pl.List(pl.Int32), "sampled_ids": pl.List(pl.Int32), "logprobs": pl.List(pl.Float32)}
_BATCH = 64
"""Calls per row group. A row holds its whole prompt, so this bounds the memory of writer and reader."""


def write(job: Job) -> Written:
    if job.out.suffix.lower() != ".parquet":
        raise InputError(f"Token records are Parquet, so {job.out} must end in .parquet.")
    folder = job.run.folder / "manifests"
    manifest = cache(lambda key: load_manifest(folder / key))
    if job.stage == COLLECT and job.run.credited:
        episodes = _credited(job)
    else:
        episodes = _frozen(job, [manifest(path.name) for path in sorted(folder.glob("[!.]*"))])
        job.notes.append(
            "There are no advantages: the ledger has them only for the calls that a finished run replayed."
        )
    calls = pl.concat(
        _calls(manifest(key)).join(part, on="episode", maintain_order="left")
        for (key,), part in episodes.group_by("manifest", maintain_order=True)
    )
    about = calls.select(*_ABOUT, "call", "^advantage_.*$")

    def batches(*hints: object) -> Iterator[pl.DataFrame]:
        for first in range(0, len(calls), _BATCH):
            job.progress("export", first, len(calls))
            places = calls.slice(first, _BATCH).select("manifest", "index").rows()
            columns = zip(*(_record(manifest(key), index) for key, index in places), strict=True)
            yield about.slice(first, _BATCH).hstack(
                [pl.Series(name, lists) for name, lists in zip(_LISTS, columns, strict=True)]
            )
        job.progress("export", len(calls), len(calls))

    with staged_file(job.out) as path:
        source = pl.io.plugins.register_io_source(batches, schema={**about.schema, **_LISTS})
        source.sink_parquet(path, compression_level=1, statistics=False, row_group_size=_BATCH)
    return Written(len(calls), "call")


def _credited(job: Job) -> pl.DataFrame:
    """`--arm` and `--seed` name those that were trained, and not the model that collected."""
    about = job.planned.select(_ABOUT).unique("episode")
    rows = job.chosen(job.run.advantages.join(about, on="episode", maintain_order="left"))
    named = rows.with_columns(name=pl.format("advantage_{}_seed{}", "arm", "seed"))
    wide = named.pivot("name", index="episode", values="advantage", aggregate_function="first")
    episodes = rows.unique("episode", keep="first", maintain_order=True).select(*_ABOUT, "manifest")
    return episodes.join(wide, on="episode", maintain_order="left")


def _frozen(job: Job, manifests: list[Manifest]) -> pl.DataFrame:
    kept = [each.episodes.filter("kept").select("episode", manifest=pl.lit(each.key)) for each in manifests]
    episodes = job.chosen(job.planned)
    if kept:
        episodes = episodes.join(pl.concat(kept), on="episode", maintain_order="left_right")
    if not kept or episodes.is_empty():
        raise InputError(
            f"No manifest of {job.run.folder} holds these episodes of the stage {job.stage}. Token records "
            "come from what a study has frozen for training. For transcripts, use --format atif."
        )
    return episodes.unique("episode", keep="first", maintain_order=True).select(*_ABOUT, "manifest")


def _calls(manifest: Manifest) -> pl.DataFrame:
    return (
        manifest.episodes.select("episode")[manifest.calls["row"]]
        .with_row_index()
        .with_columns(call=pl.int_range(pl.len()).over("episode"))
    )


def _record(manifest: Manifest, call: int) -> tuple[pl.Series, pl.Series, pl.Series]:
    ids, prompt_length = manifest.tokens(call)
    return (
        pl.Series(ids[:prompt_length]),
        pl.Series(ids[prompt_length:]),
        pl.Series(manifest.recorded([call])),
    )
