"""The processes that train one model together."""

from dataclasses import dataclass

import torch
import torch.distributed as distributed
from torch import Tensor


@dataclass(frozen=True)
class Group:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """The leader does all the writing that is not sharded."""
        return self.rank == 0

    def total(self, values: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def least(self, value: int) -> int:
        values = torch.tensor(value, device=self.device)
        if self.size > 1:
            distributed.all_reduce(values, distributed.ReduceOp.MIN)
        return int(values)

    def leaders(self, value: int) -> int:
        """The leader's value, once every rank has come here. Clocks and shared disks differ between hosts."""
        return int(self.total(torch.tensor(value * self.leads, device=self.device)))

    def wait(self) -> None:
        self.leaders(0)
