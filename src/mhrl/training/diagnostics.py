"""What each step did, as a row of a table and for TensorBoard."""

import math
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import polars as pl
import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from mhrl.training.loss import Terms


class Figures(NamedTuple):
    """A figure is None if it is not finite, or if the loss has no such term."""

    loss: float | None
    kl: float | None
    gradient_norm: float | None
    mean_ratio: float | None
    ess: float | None
    clipped_share: float | None
    tokens_per_s: float | None


SUMS = 7


def pack_sums(terms: Terms, weights: Tensor, tokens: int) -> Tensor:
    """Added up over a step's packs and ranks, these give its figures."""
    absent = torch.full_like(weights, torch.nan)
    loss, kl, ratio, clipped = (absent if each is None else each.detach().double() for each in terms)
    sums = (each.sum() for each in (loss * weights, kl * weights, ratio, ratio**2, clipped))
    return torch.stack([*sums, loss.new_full((), len(loss)), loss.new_full((), tokens)])


def step_figures(sums: list[float], norm: float, seconds: float) -> Figures:
    loss, kl, ratios, squares, clipped, sampled, tokens = sums
    values = loss, kl, norm, ratios / sampled, ratios**2 / (sampled * squares), clipped / sampled
    return Figures(*(value if math.isfinite(value) else None for value in (*values, tokens / seconds)))


def write_steps(steps: list[Figures], path: Path) -> None:
    pl.DataFrame(steps, dict.fromkeys(Figures._fields, pl.Float64), orient="row").write_parquet(path)


def read_steps(path: Path) -> list[Figures]:
    return [Figures(*row) for row in pl.read_parquet(path, glob=False).rows()]


class Board:
    def __init__(self, writer: SummaryWriter | None) -> None:
        self._writer = writer

    def add(self, number: int, figures: Figures) -> None:
        for name, value in figures._asdict().items():
            if self._writer and value is not None:
                self._writer.add_scalar(name, value, number)


@contextmanager
def open_board(folder: Path | None, steps: list[Figures]) -> Iterator[Board]:
    """It starts anew from `steps`, so that those lost with a killed run do not show twice."""
    if folder is None:
        yield Board(None)
        return
    shutil.rmtree(folder, ignore_errors=True)
    with closing(SummaryWriter(folder, max_queue=1000, flush_secs=10)) as writer:
        board = Board(writer)
        for number, figures in enumerate(steps, 1):
            board.add(number, figures)
        yield board
