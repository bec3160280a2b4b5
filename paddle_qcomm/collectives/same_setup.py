"""Makes sure that the ranks of a collective encode and decode alike: by config and by kernels."""

from __future__ import annotations

import atexit
import logging
import threading
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import paddle.distributed as dist
from paddle import Tensor

from ..codecs import backends
from ..comm.all_ranks import differing
from ..comm.attendance import check_in
from ..comm.flags import gather_json
from ..comm.roll_call import RollCall, StoreLostError, StoreSilentError, library_seconds, name_of
from ..comm.store import store_of_job
from ..comm.transport import Transport
from ..config import Config
from ..log import say
from ..paddle_compat import tensors
from ..paddle_compat.process_groups import job_store
from ..version import __version__
from .config_forecast import ConfigForecast, Settings
from .plans.bucket_size import chosen_bucket_mb

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0
_OCCASION = "a single collective"


def agree_on_kernels(device_of: Tensor, transport: Transport) -> None:
    """Raise unless all ranks have the same kernels. Paddle ops decode a little differently."""
    if transport.blocks or transport.agreed.has_same_kernels:
        return
    name, problem = backends.name_for(device_of), backends.cuda_problem(device_of)
    names, told = zip(*gather_json([name, f"{name} ({problem})" if problem else name], transport))
    if len(set(names)) > 1:
        remedy = "QCOMM_CUDA_KERNELS=0 on all of them would use Paddle ops."
        raise RuntimeError(differing("kernels", told, transport.group.ranks, remedy))
    transport.agreed.has_same_kernels = True


def agree_on_config(config: Config, transport: Transport) -> None:
    """Raise if the ranks' configs differ. It precedes each single call whose config matters."""
    if transport.agreed.config_check is None:
        check_in(transport)
        # Gloo's calls make the host wait anyway, so one more small call is the simplest way.
        check = _compare if transport.blocks else _DeviceCheck(transport).before_call
        transport.agreed.config_check = check
    transport.agreed.config_check(config, transport)


class _DeviceCheck(RollCall):
    """Compares configs at the job's store, so that the host never waits for its device.

    All ranks expect the same config, since they have made the same calls. One that passes it
    leaves a note, and goes on without waiting. So of ranks that differ, at least one has an
    unexpected config. It sends nothing until the others have come too, and reads the notes of
    those that have not.
    """

    def __init__(self, transport: Transport) -> None:
        name, seconds = f"config/{name_of(transport)}", library_seconds(is_gloo=False)
        advice = "Look for the cause there."
        super().__init__(store_of_job(), name, transport.group.ranks, seconds, advice)
        self._forecast = ConfigForecast()
        self._settings: Settings = ()
        self._calls, self._last_call_at = 0, 0.0
        self._digest_sums = [0, 0]
        """The sums of even and of odd meetings, since a rank may be at the next one already."""
        self._compared: set[Settings] = set()
        self._has_store = True
        self._watcher: threading.Thread | None = None
        self._failure: Exception | None = None

    def before_call(self, config: Config, transport: Transport) -> None:
        if self._failure:
            raise self._failure
        self._calls += 1
        self._settings = settings = _settings(config, transport)
        if settings == self._forecast.expected:
            self._leave_note()
        elif not (self._meet_with(_digest(settings)) and settings in self._compared):
            self._forecast.start_over()
            _compare(config, transport)  # All ranks are here, and all learn what differs.
            self._compared.add(settings)
        self._forecast.note(settings)

    def judge(self, late: list[int], waited: float, occasion: str) -> Exception | None:
        gone_on = [rank for rank in late if self.number(f"{self.key}/call/{rank}") >= self._calls]
        if gone_on and (expected := self._forecast.expected):
            settings = dict.fromkeys(gone_on, expected) | {dist.get_rank(): self._settings}
            ranks = sorted(settings)
            return _difference([settings[rank] for rank in ranks], ranks)
        return super().judge(late, waited, occasion)

    def _meet_with(self, digest: int) -> bool:
        """Meet the other ranks, and return whether none has brought another digest."""
        if not self._has_store:
            return True
        turn = self.meetings % 2
        key, expected = f"{self.key}/digests/{turn}", self._digest_sums[turn]
        try:
            with self.reaching_the_store(_OCCASION):
                self.add(key, digest)
            self.meet(_OCCASION)
            with self.reaching_the_store(_OCCASION):
                self._digest_sums[turn] = self.number(key)
        except (StoreLostError, StoreSilentError):
            if 0 in self.ranks:
                raise
            self._go_on_without_store()
            return True
        except (OSError, ValueError) as error:
            self._failure = error  # Other ranks may have queued the call: the group is out of step.
            raise
        return self._digest_sums[turn] == expected + digest * len(self.ranks)

    def _leave_note(self) -> None:
        """Tell the store of this call. No other thread could, as Paddle may wait with the GIL."""
        self._last_call_at = time.monotonic()
        if self._has_store:
            try:  # It has no answer to wait for.
                job_store().set(f"{self.key}/call/{dist.get_rank()}", str(self._calls))
            except (OSError, RuntimeError, ValueError):
                self._go_on_without_store()
        if self._watcher is None:
            stop = threading.Event()
            self._watcher = threading.Thread(target=self._watch, args=[stop], daemon=True)
            self._watcher.start()
            # A thread that returns from Paddle while Python shuts down aborts the process.
            atexit.register(self._watcher.join, _LONGEST_PAUSE)
            atexit.register(stop.set)

    def _watch(self, stop: threading.Event) -> None:
        """Learns of a rank that has refused a call which this one has queued on its device."""
        while not self._failure:
            idle = time.monotonic() - self._last_call_at
            if stop.wait(min(max(idle / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)):
                return
            try:
                with suppress(TimeoutError):
                    if failure := self.failure():
                        say(str(failure), logging.ERROR)
                        self._failure = failure
            except ConnectionError:
                return

    def _go_on_without_store(self) -> None:
        """Stop using the store, since a subgroup may outlive rank 0."""
        self._has_store = False
        say("rank 0 has left the job, so from now on only new configs are compared between ranks")


def _compare(config: Config, transport: Transport) -> None:
    """Raise on all ranks if their configs differ. All ranks of the group must call it."""
    settings = _settings(config, transport)
    # On Gloo, an all-gather has half the round trips of an all-reduce.
    own = tensors.to_device(np.array([_digest(settings)], np.int32).view(np.uint8))
    digests, task = transport.all_gather(own)
    task.wait()
    if len(set(tensors.to_host(digests).view(np.int32))) > 1:
        raise _difference(gather_json(settings, transport), transport.group.ranks)


def _difference(settings: Sequence[Settings], ranks: Sequence[int]) -> ValueError:
    rows = [row for row in zip(*settings) if len(set(row)) > 1]
    return ValueError(differing("config", [", ".join(own) for own in zip(*rows)], ranks))


def _digest(settings: Settings) -> int:
    return zlib.crc32("\n".join(settings).encode()) >> 1


def _settings(config: Config, transport: Transport) -> Settings:
    bucket_mb = chosen_bucket_mb(config, transport) or "not set"
    return (
        f"paddle_qcomm {__version__}",
        f"codec = {config.codec}",
        f"bits = {config.bits}",
        f"bucket_mb = {bucket_mb}",
        f"hierarchy = {config.hierarchy}",
    )
