"""What data-parallel and sharded sync share: routes, error feedback, statistics and their state."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed import ReduceOp

from ..codecs import backends
from ..codecs.base import FlatCodec
from ..codecs.catalog import get_codec
from ..codecs.packers import Packer, packer_for
from ..codecs.pieces import Matrix
from ..collectives.calls import choose_codec
from ..collectives.exact_buckets import reduce_in_buckets
from ..collectives.groups import describe_ranks, ranks_by_host
from ..collectives.hierarchy import hosts_of, route_name, sum_to_all, sum_to_owners
from ..collectives.pipeline import InFlight
from ..collectives.preparation import agree_on_kernels, warm_up_kernels
from ..collectives.quantized import ring_bytes
from ..collectives.transport import Transport
from ..config import Config
from ..config.names import AUTO, AUTO_CANDIDATES
from ..paddle_compat import tensors
from .error_feedback import ErrorFeedback
from .maxima import RunningMax
from .meter import ErrorMeter, Stats, now
from .parameters import Parameter
from .policy import Route, routes_for
from .slices import GradientSlice
from .tuner import CodecTuner

STATE_VERSION = 1


class Channel:
    """`layout` names how gradients are cut among ranks, and is empty if they stay whole."""

    def __init__(
        self, config: Config, parameters: Sequence[Parameter], exact: set[int], layout: str = ""
    ) -> None:
        self.config, self.parameters, self._layout = config, parameters, layout
        self.tuner = CodecTuner() if config.codec == AUTO else None
        self._routes_by_codec = {
            name: routes_for(config.model_copy(update={"codec": name}), parameters, exact)
            for name in (AUTO_CANDIDATES if self.tuner else [config.codec])
        }
        self.decision_group: Transport | None = None
        """The ranks that `auto` chooses for, by default the first that `prepare` is given."""
        self.maxima = {
            one.name: RunningMax(one) for one in parameters if one.name not in self.routes
        }
        self.feedback = ErrorFeedback()
        self.has_feedback = any(route.feedback for route in self._every_route())
        self.stats = Stats()
        self.step = 0
        """The optimizer steps before this one."""
        self.loss_scale: Callable[[], float] = lambda: 1.0
        """What the gradients are multiplied by at present."""
        self._meter: ErrorMeter | None = None
        self._wants_measure = self._has_measured = self._is_timed = False
        self._seconds = 0.0
        self._device_of = paddle.zeros([1])

    @property
    def routes(self) -> dict[str, Route]:
        return self._routes_by_codec[self.tuner.codec if self.tuner else self.config.codec]

    def prepare(self, transport: Transport, to_owners: bool = False) -> None:
        """Do now what would count as the first step's time."""
        if self.parameters and tensors.has_memory(self.parameters[0].tensor):
            self._device_of = self.parameters[0].tensor
        self.decision_group = self.decision_group or transport
        agree_on_kernels(self._device_of, transport)
        ranks_by_host(transport)  # `describe` gives them, also where the route needs none.
        hosts = hosts_of(transport, self.config)
        if (slow := hosts.between if hosts else transport) is None:
            return
        agree_on_kernels(self._device_of, slow)
        for codec, feedback in {(one.codec, one.feedback) for one in self._every_route()}:
            warm_up_kernels(codec, feedback, self._device_of, slow.size, to_owners)
        if to_owners:
            slow.exchange_method()
        elif slow.size > 2:
            slow.all_to_all_method()

    def part(self, parameter: Parameter, values: Tensor) -> GradientSlice:
        """How a parameter's whole gradient travels in this step."""
        route, flat = self.routes.get(parameter.name), Matrix(1, tensors.count_of(values))
        key = f"{parameter.name}|{self._layout}" if self._layout else parameter.name
        if route is None or self._is_warming_up:
            return GradientSlice(key, values, choose_codec(get_codec("none"), values, flat), flat)
        codec = choose_codec(route.codec, values, route.matrix)
        if codec is route.codec:
            return GradientSlice(key, values, codec, route.matrix, route.feedback)
        return GradientSlice(key, values, codec, flat)

    def ready_residuals(self, parts: Sequence[GradientSlice]) -> list[Tensor]:
        """Makes or rescales them now, so that a second stream frees no memory of this one."""
        scale = self.loss_scale() if self.has_feedback else 1.0
        return [self.feedback.residual(part, scale) for part in parts if part.feedback]

    def all_reduce(
        self, parts: Sequence[GradientSlice], transport: Transport, op: Any, is_sample: bool = True
    ) -> None:
        """Only samples count towards a measured error."""
        nbytes = sum(tensors.nbytes_of(part.values) for part in parts)
        self.stats.stock_bytes += ring_bytes(nbytes, transport.size)
        self.stats.bytes_sent += self.send(parts, transport, op, self._meter if is_sample else None)

    def send(
        self,
        parts: Sequence[GradientSlice],
        transport: Transport,
        op: Any,
        meter: ErrorMeter | None,
    ) -> int:
        """`all_reduce` without the statistics. Returns the bytes sent."""
        weight, sent = 1 / transport.size if op == ReduceOp.AVG else 1.0, 0
        for members in _alike(parts):
            values, matrices = zip(*((part.values, part.matrix) for part in members))
            if members[0].codec is None:
                reduce_in_buckets(values, op, transport, self.config.bucket_mb)
                sent += ring_bytes(sum(map(tensors.nbytes_of, values)), transport.size)
            else:
                packer = self._packer(members)
                sent += sum_to_all(packer, matrices, transport, weight, self.config, meter)
        return sent

    def reduce_to_owners(
        self,
        parts: Sequence[GradientSlice],
        transport: Transport,
        op: Any,
        in_flight: InFlight | None,
    ) -> None:
        """Reduce each part to its owner."""
        weight = 1 / transport.size if op == ReduceOp.AVG else 1.0
        parts = [part if part.codec else replace(part, codec=get_codec("none")) for part in parts]
        for members in _alike(sorted(parts, key=lambda part: part.owner)):
            matrices, owners = zip(*((part.matrix, part.owner) for part in members))
            self.stats.bytes_sent += sum_to_owners(
                self._packer(members, kept_by=transport.rank),
                *(matrices, owners, transport, weight, self.config, self._meter),
                in_flight=None if self._is_timed else in_flight,
            )

    def measure_next(self) -> None:
        """Take the next step's error, and on a device its time, which means waiting for it."""
        self._wants_measure = True

    def begin_measuring(self, may_wait: bool) -> None:
        """If this step is due. A meter that may wait for the device can leave out its own time."""
        is_due = self._wants_measure or not (self._is_warming_up or self._has_measured)
        if is_due and not self.is_tuning:
            self._meter = self._meter or ErrorMeter(may_wait)

    @contextmanager
    def timed(self, transport: Transport) -> Iterator[None]:
        """Goes around each piece of a step's sync."""
        self.begin_measuring(not transport.blocks)
        waits = (self._meter is not None or self.is_tuning) and not transport.blocks
        self._is_timed = waits or transport.blocks
        start = now(waits, own_stream_only=transport.is_inline)
        yield
        self._seconds += (now(waits) - start) * self._is_timed

    def end_step(self) -> None:
        self.stats.steps += 1
        self.stats.timed_steps += self._is_timed
        self.stats.seconds += self._seconds
        if self.tuner and self.is_tuning:
            assert self.decision_group is not None
            if (
                reason := self.tuner.note(self._seconds, self.decision_group)
            ) and not self.decision_group.rank:
                print(f"[qcomm] {reason}", flush=True)
            if self.tuner.chosen:  # The other candidates' residuals would never be used again.
                self.feedback.keep(self._still_fits)
        if self._meter:
            self.stats.seconds -= self._meter.seconds
            self.stats.error = self._meter.relative_error()
            self._wants_measure, self._has_measured = False, not self._is_warming_up
        self._meter, self._is_timed, self._seconds = None, False, 0.0
        self.step += 1

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "step": self.step,
            "error_feedback": self.feedback.state_dict(),
            "stats": asdict(self.stats),
            "chosen": self.tuner.chosen if self.tuner else None,
        }

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version") != STATE_VERSION:
            raise ValueError(
                f"this release reads version {STATE_VERSION} of GradSync's state, "
                f"not version {state.get('version')!r}"
            )
        step = state.get("step")
        if not isinstance(step, int) or step < 0:
            raise ValueError(f"GradSync's state is damaged: its step is {step!r}")
        feedback = state.get("error_feedback")
        if not isinstance(feedback, Mapping):
            raise ValueError("GradSync's state is damaged: it lacks `error_feedback`")
        stats = state.get("stats", {})
        if not isinstance(stats, Mapping) or not all(
            name in vars(self.stats) and isinstance(value, (int, float))
            for name, value in stats.items()
        ):
            raise ValueError(f"GradSync's state is damaged: its statistics are {stats!r}")
        if (chosen := state.get("chosen")) not in (None, *AUTO_CANDIDATES):
            raise ValueError(f"GradSync's state is damaged: its chosen codec is {chosen!r}")
        if self.tuner:
            self.tuner = CodecTuner()
            self.tuner.chosen = chosen
        self.feedback.set_state_dict(feedback, self._still_fits, self._device_of)
        vars(self.stats).update(asdict(Stats(**stats)))
        self.step = step

    def describe(self, transport: Transport, to_owners: bool = False) -> str:
        """Of a transport that `prepare` was given. One rank may call it alone."""
        config, rules, warmup = self.config, len(self.config.rules), self.config.warmup_steps
        ways = {route.codec.backend_for(self._device_of) for route in self._every_route()}
        problem = backends.cuda_problem(self._device_of)
        chosen = self.tuner and self.tuner.chosen
        is_open = self.tuner is not None and not chosen
        is_exact = not is_open and all(one.codec.name == "none" for one in self.routes.values())
        facts = [
            f"codec {config.codec}"
            + f" ({chosen})" * bool(chosen)
            + f" at {config.bits:g} bits" * (config.codec == "adaptive")
            + f" and {rules} rule{'s' * (rules > 1)}" * (rules > 0)
            + " with error feedback" * self.has_feedback
            + f" after {warmup} exact steps" * (warmup > 0),
            f"route {'exact sum' if is_exact else route_name(transport, config, to_owners)}"
            + f" under {self._layout}" * bool(self._layout),
            f"back end {transport.backend} with {' and '.join(sorted(ways)) or 'no kernels'}"
            + f" (no CUDA kernels: {problem})" * bool(problem),
            describe_ranks(transport),
        ]
        if not (is_exact or is_open) and (share := self._exact_share()) >= 0.01:
            facts.append(f"{share:.0%} of the values exact")
        return ", ".join(facts)

    @property
    def _is_warming_up(self) -> bool:
        return self.step < self.config.warmup_steps

    @property
    def is_tuning(self) -> bool:
        return self.tuner is not None and not self.tuner.chosen and not self._is_warming_up

    @property
    def codecs(self) -> list[FlatCodec]:
        return list(dict.fromkeys(route.codec for route in self._every_route()))

    def _every_route(self) -> list[Route]:
        return [route for routes in self._routes_by_codec.values() for route in routes.values()]

    def _packer(self, parts: Sequence[GradientSlice], kept_by: int | None = None) -> Packer:
        """Parts of the rank `kept_by` never travel, and so need no residual."""
        assert parts[0].codec is not None
        loss_scale = self.loss_scale() if parts[0].feedback else 1.0
        residuals = [
            part.values if part.owner == kept_by else self.feedback.residual(part, loss_scale)
            for part in parts
            if part.feedback
        ]
        return packer_for(parts[0].codec, [part.values for part in parts], residuals)

    def _still_fits(self, key: str, matrix: Matrix) -> bool:
        name, _, layout = key.rpartition("|") if self._layout else (key, "", "")
        is_open = self.tuner is not None and not self.tuner.chosen
        tables = self._routes_by_codec.values() if is_open else [self.routes]
        routes = [table[name] for table in tables if name in table and table[name].feedback]
        if layout:
            return bool(routes) and f"{layout} ".startswith(f"{self._layout} ")
        return any(route.matrix == matrix for route in routes)

    def _exact_share(self) -> float:
        exact = total = 0
        for parameter in self.parameters:
            route = self.routes.get(parameter.name)
            count = 0 if parameter.tensor.stop_gradient else tensors.count_of(parameter.tensor)
            exact += count * (route is None or route.codec.name == "none")
            total += count
        return exact / max(total, 1)


def _alike(parts: Sequence[GradientSlice]) -> list[list[GradientSlice]]:
    """The parts that can share a collective."""
    groups: dict[tuple[FlatCodec | None, bool], list[GradientSlice]] = {}
    for part in parts:
        groups.setdefault((part.codec, part.feedback), []).append(part)
    return list(groups.values())
