"""The profiler of one rank. It records each step, and now and then compares notes with the rest."""

from __future__ import annotations

import json
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakSet

import paddle
import paddle.distributed as dist
from paddle import Tensor, nn

from ...comm.flags import gather_json, largest
from ...comm.groups import ranks_by_host
from ...comm.roll_call import RollCall
from ...comm.store import store_of_job
from ...comm.transport import Transport
from ...compression.parameters import Parameter, parameters_of
from ...hooks.traffic import around_collectives, watch_reducers, watch_updates
from ...hooks.wrappers import model_inside, watch_wrappers
from ...log import say
from ...paddle_compat import tensors
from ...paddle_compat.stopwatch import Stopwatch
from ...sync.traffic import StepTraffic
from ...sync.turns import Turns
from .model import Moved, RankRecord, make_profile
from .rehearsal import Rehearsal
from .report import PROFILE_FILE

FEWEST_STEPS = 3
"""The first step warms up, and the third's update ends the first one that counts."""
_RECENT_STEPS, _MOST_STEPS_BETWEEN_MEETINGS = 24, 50
_SECOND_REHEARSAL = 28
"""A meeting by which most learning rates have left zero, so that weights change as they will."""
_TIMED_ON_A_DEVICE = 3
"""One step in this many is timed, since that costs an event or a wait around each call."""
_GLOO_SECONDS, _DEVICE_SECONDS = 20, 120
"""How long ranks wait for each other. One that waits in Gloo meanwhile would fail after 30 s."""


class _Step(NamedTuple):
    stopwatch: Stopwatch
    traffic: StepTraffic | None


class Profiler:
    """Follows a job from before its first call. It ends the job after `most_steps`, unless 0."""

    def __init__(self, folder: str, most_steps: int) -> None:
        self._file, self._most_steps = Path(folder, PROFILE_FILE), most_steps
        self.turns, self.problem = Turns(), ""
        self._steps: deque[_Step] = deque(maxlen=_RECENT_STEPS)
        self._step, self._running = _Step(Stopwatch(False), None), ExitStack()
        self._next_meeting = self._next_rehearsal = FEWEST_STEPS
        self._sharded_on = ""
        self._roll_call: RollCall | None = None
        self._models: WeakSet[nn.Layer] = WeakSet()
        self._rehearsal, self._updated = Rehearsal(), dict[int, Tensor]()
        self._hooks = ExitStack()
        self._hooks.enter_context(around_collectives(self._call))
        watch_wrappers(self)
        watch_reducers(self)
        watch_updates(self._before_update)

    def reducer_for(self, wrapper: Any) -> None:
        self._models.add(model_inside(wrapper))

    def on_hybrid_model(self, model: nn.Layer) -> None:
        self._models.add(model)

    def on_sharded_model(self, model: nn.Layer, *_: Any) -> None:
        self._models.add(model)
        self._sharded_on = paddle.get_device()

    def after_hybrid_step(self, optimizer: Any) -> None:
        pass

    def reducing(self, group: Any, dtype: Any, nbytes: int) -> AbstractContextManager[None]:
        traffic = self._step.traffic
        return traffic.reducing(group, dtype, nbytes) if traffic else nullcontext()

    def gathering_rows(self, group: Any, nbytes: int) -> AbstractContextManager[None]:
        traffic = self._step.traffic
        return traffic.gathering_rows(group, nbytes) if traffic else nullcontext()

    def backward_pass(self) -> AbstractContextManager[None]:
        return self._step.traffic.backward.running() if self._step.traffic else nullcontext()

    def _call(self, method: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        traffic = self._step.traffic
        return traffic.call(method, stock, *args, **kwargs) if traffic else stock(*args, **kwargs)

    def _before_update(self, optimizer: Any, weights: Sequence[Tensor]) -> None:
        self._updated.update((id(weight), weight) for weight in weights)
        if self.turns.note_update(id(optimizer)):
            # With offload, stages 2 and 3 make the CPU the current device for their update.
            with _on_device(self._sharded_on or paddle.get_device()):
                self._end_step()

    def _end_step(self) -> None:
        self._running.close()
        count, ended, self._step = self.turns.count, self._step, _Step(Stopwatch(False), None)
        if count >= FEWEST_STEPS:
            self._steps.append(ended)
        is_last = 0 < self._most_steps < count
        if not self.problem and dist.get_world_size() > 1 and dist.is_initialized():
            try:
                with tensors.plain_ops():
                    self._between_steps(count, is_last)
            except Exception as error:  # The job goes on, with what has been measured so far.
                self.problem = f"{type(error).__name__}: {error}"
                say(f"the profile ends at step {count}. {self.problem}", logging.WARNING)
        self._updated = {}
        if is_last:
            raise SystemExit(0)

    def _between_steps(self, count: int, is_last: bool) -> None:
        if count == self._next_meeting or (is_last and count > FEWEST_STEPS):
            self._next_meeting = count + min(count // 2, _MOST_STEPS_BETWEEN_MEETINGS)
            self._meet(count)
        if count + 1 == self._next_rehearsal:
            self._rehearsal.note_weights(self._parameters())
        on_device = paddle.get_device() != "cpu"
        traffic = None
        if not on_device or count % _TIMED_ON_A_DEVICE == FEWEST_STEPS - 1:
            traffic = StepTraffic(True, self._updated.values())
        self._step = _Step(Stopwatch(on_device), traffic)
        self._running.enter_context(self._step.stopwatch.running())

    def _meet(self, count: int) -> None:
        """Put all ranks' records together, and leave the profile for each host's command."""
        world = Transport.of()
        assert world is not None
        # What can fail on one rank comes before the roll call, which then keeps the others from
        # pairing our collectives with that rank's next ones.
        timed = [step.traffic for step in self._steps if step.traffic]
        # The timed steps on a device are slower than the job's own.
        untimed = [step for step in self._steps if not step.traffic]
        seconds = [step.stopwatch.seconds() for step in untimed or self._steps]
        backward = [traffic.backward.seconds() for traffic in timed]
        moved = [_moved_in(traffic) for traffic in timed]
        samples = None
        if count == self._next_rehearsal:
            samples = self._rehearsal.prepare(self._parameters())
        self._call_the_roll(world, count)
        if samples:
            self._rehearsal.run(timed[-1].flows, samples, world)
            self._next_rehearsal = _SECOND_REHEARSAL
            # A loss scaler's first steps often overflow, and then tell nothing of the errors.
            if largest([samples.has_overflowed], world)[0]:
                self._next_rehearsal = self._next_meeting
        record = RankRecord(
            seconds, backward, moved, self._rehearsal.costs, self._rehearsal.token_costs
        )
        records = [RankRecord.parse(told) for told in gather_json(record, world)]
        hosts = ranks_by_host(world)
        if world.rank in (ranks[0] for ranks in hosts):
            profile = make_profile(records, hosts, self._rehearsal.links, count - 1)
            (draft := self._file.with_suffix(".draft")).write_text(json.dumps(asdict(profile)))
            draft.replace(self._file)

    def _call_the_roll(self, world: Transport, count: int) -> None:
        if self._roll_call is None:
            seconds = _GLOO_SECONDS if world.blocks else _DEVICE_SECONDS
            advice = "It needs `qcomm profile` on each host, and ranks that take the same steps."
            self._roll_call = RollCall(
                store_of_job(), "profile", world.group.ranks, seconds, advice
            )
        self._roll_call.meet(f"step {count}")

    def _parameters(self) -> list[Parameter]:
        """The trained ones, by their model's names where a wrapper has shown us the model."""
        known = {id(one.tensor): one for model in self._models for one in parameters_of(model)}
        unnamed = [Parameter((one.name,), one, None) for one in self._updated.values()]
        found = known.values() or unnamed
        return sorted((one for one in found if one.is_trainable), key=lambda one: one.name)


@contextmanager
def _on_device(device: str) -> Iterator[None]:
    with ExitStack() as stack:
        if (current := paddle.get_device()) != device:
            stack.callback(paddle.set_device, current)
            paddle.set_device(device)
        yield


def _moved_in(traffic: StepTraffic) -> list[Moved]:
    return [
        Moved(lane, flow.sent, flow.stopwatch.seconds()) for lane, flow in traffic.flows.items()
    ]
