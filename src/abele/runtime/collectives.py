"""Operations between replicas, and the lockstep in which replicas run when a step has any."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from abele.errors import AbeleError
from abele.passes.collectives import (
    all_gather,
    all_reduce,
    join,
    meeting,
    reduce_scatter,
    replica_count,
    replica_index,
    replicas,
    split,
)

__all__ = [
    "Lockstep",
    "all_gather",
    "all_reduce",
    "join",
    "reduce_scatter",
    "replica_count",
    "replica_index",
    "replicas",
    "split",
]


class Lockstep:
    """Runs one micro-batch on each replica, each on a thread. Only one runs at a time, and always in the same order:
    a replica hands on when it reaches an exchange or its end."""

    def __init__(self, count: int, gather: Callable[[Tensor], Tensor]) -> None:
        """`gather` extends the stacked tensors of this process's replicas by those of the other processes."""
        self.count, self.gather = count, gather
        self.turns = [threading.Semaphore(0) for _ in range(count)]
        self.offered: list[Tensor] = []
        self.gathered = torch.empty(0)
        self.finished = 0
        self.failure: BaseException | None = None

    def run(self, work: Callable[[int], None]) -> None:
        threads = [threading.Thread(target=self._replica, args=(index, work)) for index in range(self.count)]
        for thread in threads:
            thread.start()
        try:
            self.turns[0].release()
            for thread in threads:
                thread.join()
        except BaseException as interrupt:
            self.failure = interrupt
            self.turns[0].release()
            for thread in threads:
                thread.join()
        if self.failure:
            raise self.failure

    def _replica(self, index: int, work: Callable[[int], None]) -> None:
        meeting.set(lambda x: self._meet(index, x))
        try:
            self._wait(index)
            work(index)
            self.finished += 1
            self._check_in_step(bool(self.offered))
        except BaseException as error:
            self.failure = self.failure or error
        self.turns[(index + 1) % self.count].release()

    def _meet(self, index: int, x: Tensor) -> Tensor:
        self._check_in_step(self.finished > 0)
        self.offered.append(x)
        if index == self.count - 1:
            self.gathered, self.offered = self.gather(torch.stack(self.offered)), []
        self.turns[(index + 1) % self.count].release()
        self._wait(index)
        return self.gathered

    def _wait(self, index: int) -> None:
        self.turns[index].acquire()
        if self.failure:
            raise AbeleError("Another replica failed.")

    @staticmethod
    def _check_in_step(apart: bool) -> None:
        if apart:
            raise AbeleError(
                "Some replicas reached a collective operation and others did not. "
                "Move it out of the branch or loop whose condition differs between replicas."
            )
