"""Moves chunks through alternating kernel and wire stages, so that the two overlap."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ..comm.tasks import Finished
from ..paddle_compat import tensors

Job = Iterator[Any]
"""A generator that yields after each stage. Kernel stages come first and last, and a wire stage
yields the task of the collective that it started."""


def run_pipelined(jobs: Sequence[Job], stages: int, calls_block: bool) -> None:
    """Run the jobs, each one stage behind the job before it.

    All wire stages run on the calling thread, in an order that depends on nothing but the number
    of jobs, so every rank makes the same calls in the same order.
    """
    if len(jobs) == 1:
        finish(jobs[0])
    elif calls_block:
        _run_with_worker(jobs, stages)
    else:
        _run_on_streams(jobs, stages)


def finish(job: Job) -> None:
    """Run a job to its end. On a device only the stream waits."""
    for task in job:
        if task is not None:
            task.wait()


class InFlight(Finished):
    """Jobs that stay on the wire while the caller computes. It serves as their task.

    Each `start` moves the earlier jobs on by one collective, which bounds the buffers held. The
    newest go first, so that their collective is queued before the stream waits for an older one.
    """

    def __init__(self, jobs: Sequence[Job] = ()) -> None:
        self._waiting: list[tuple[Job, Any]] = []
        self.joins_last_start = False
        """Whether the next `start` leaves the earlier jobs be, as they have only just started."""
        if jobs:
            self.start(jobs)

    def start(self, jobs: Sequence[Job]) -> None:
        left_alone: list[tuple[Job, Any]] = []
        if self.joins_last_start:
            left_alone, self._waiting, self.joins_last_start = self._waiting, [], False
        self._waiting[:0] = [(job, Finished()) for job in jobs]
        self._advance()
        self._waiting += left_alone

    def wait(self, timeout: object = None) -> bool:
        if self._waiting:
            with tensors.plain_ops():
                while self._waiting:
                    self._advance()
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return not self._waiting

    def _advance(self) -> None:
        waiting, self._waiting = self._waiting, []
        for job, task in waiting:
            task.wait()
            if next(job, job) is not job:
                self._waiting.append((job, next(job)))


def _ticks(jobs: int, stages: int) -> Iterator[tuple[list[int], list[int]]]:
    """For each tick, the jobs that are at a kernel stage and those at a wire stage."""
    for tick in range(jobs + stages - 1):
        active = range(max(0, tick - stages + 1), min(jobs, tick + 1))
        at_kernel = [job for job in active if (tick - job) % 2 == 0]
        yield at_kernel, [job for job in active if job not in at_kernel]


def _run_with_worker(jobs: Sequence[Job], stages: int) -> None:
    kernels: dict[int, Future[Any]] = {}
    with ThreadPoolExecutor(1, thread_name_prefix="qcomm") as worker:
        for at_kernel, at_wire in _ticks(len(jobs), stages):
            for job in at_kernel:
                kernels[job] = worker.submit(next, jobs[job], None)
            for job in at_wire:
                kernels[job].result()
                next(jobs[job]).wait()
        for last in kernels.values():
            last.result()


def _run_on_streams(jobs: Sequence[Job], stages: int) -> None:
    tasks: dict[int, Any] = {}
    for at_kernel, at_wire in _ticks(len(jobs), stages):
        # A collective waits for all kernels queued before it, so it is queued first.
        for job in at_wire:
            tasks[job] = next(jobs[job])
        for job in at_kernel:
            if job in tasks:
                tasks.pop(job).wait()
            next(jobs[job], None)
