"""Times the links, and our own collectives on copies of the job's tensors over the job's groups."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from ...codecs.base import FlatCodec
from ...codecs.catalog import get_codec
from ...codecs.formats.changes import COPY_BYTES
from ...codecs.packers import packer_for
from ...codecs.pieces import Matrix
from ...codecs.tokens import token_codec
from ...collectives.hierarchy import shares_of, sum_to_all, sum_to_owners
from ...collectives.plans.bucket_size import (
    SMALL_BUCKET_MB,
    bucket_mb_for,
    buckets_held,
    chunk_tiles_for,
)
from ...collectives.plans.chunks import divide_up
from ...collectives.same_setup import agree_on_kernels
from ...comm.flags import gather_json, largest
from ...comm.groups import ranks_by_host, subgroup
from ...comm.timing import grown_until_slow, seconds_for, seconds_per_byte
from ...comm.transport import Transport
from ...compression.activation_channel import key_of, time_exchange
from ...compression.parameters import Parameter
from ...compression.protection.ladder import ladder_for
from ...compression.protection.weight_error import estimate
from ...config import Config
from ...config.names import LOSSLESS
from ...kernels.formats import TILE
from ...paddle_compat import tensors
from ...paddle_compat.layers import is_never_synced
from ...sync.data_parallel.overlap import FEWEST_BUCKETS, FEWEST_VALUES
from ...sync.traffic import Flow, Lane
from ..weight_updates import WeightUpdates
from .model import CODECS, Cost, Links, TokenCost, is_compressible

_MOST_GRADIENTS, _MOST_WEIGHTS, _PROBE_BYTES = 1 << 23, 1 << 22, 32 << 20
_RUNS, _MOST_BUFFER_BYTES = 4, 96 << 20


class _Protection(NamedTuple):
    """By how much finer codecs would raise a codec's bytes, and the worst error with them."""

    growth: float
    worst_error: float
    worst_parameter: str


class Samples(NamedTuple):
    """Copies of some of a rank's gradients and weights, and what each codec makes of the former."""

    gradients: Tensor
    earlier_weights: Tensor | None
    weights: Tensor | None
    protections: dict[str, _Protection]
    has_overflowed: bool


class Rehearsal:
    """What compression would cost this rank. It changes none of the job's tensors."""

    def __init__(self) -> None:
        self.costs: list[Cost] = []
        self.token_costs: list[TokenCost] = []
        self.links = Links(0.0, 0.0)
        self._earlier_weights: Tensor | None = None

    def note_weights(self, parameters: Sequence[Parameter]) -> None:
        """Keep a sample of the weights, one step before `run`."""
        self._earlier_weights = _weight_sample(parameters)

    def prepare(self, parameters: Sequence[Parameter]) -> Samples:
        """Do what needs no other rank. It raises if the device has no room for the rest."""
        earlier, self._earlier_weights = self._earlier_weights, None
        gradients, weights = _gradient_sample(parameters), _weight_sample(parameters)
        protections = {name: _protection(get_codec(name), parameters) for name in CODECS}
        paddle.empty([_MOST_BUFFER_BYTES], "uint8")
        has_overflowed = not paddle.isfinite(gradients.sum())
        return Samples(gradients, earlier, weights, protections, has_overflowed)

    def run(self, flows: Mapping[Lane, Flow], samples: Samples, world: Transport) -> None:
        """Rehearse each lane that qcomm would take over. All ranks call it."""
        if not any(self.links):
            self.links = _time_links(world)
        gradients, before, after, protections, _ = samples
        self.costs, self.token_costs = [], _token_costs(flows, world)
        lanes = _lanes_of_all_members(flows, world)
        for lane in lanes:
            transport, flow = Transport(flows[lane].group), flows[lane]
            agree_on_kernels(gradients, transport)
            (count,) = largest([_count_for_us(lane, flows, lanes) // TILE + 1], transport)
            if lane.kind == "weights":
                self.costs += _weight_costs(lane, flow, count * TILE, before, after, transport)
                continue
            to_owners = any(one.kind == "weights" and one.ranks == lane.ranks for one in flows)
            for name, (growth, error, worst) in protections.items():
                sums = _Sums(get_codec(name), gradients, flow.dtype, transport, to_owners)
                seconds, sent, memory = sums.cost_of(count * TILE, flow.syncs)
                figures = seconds * growth, sent * growth, memory, flow.sent
                self.costs.append(Cost(lane, name, *figures, error, worst, sums.idle_share))


class _Sums:
    """Our sums of one lane's gradients, in one codec."""

    def __init__(
        self, codec: FlatCodec, sample: Tensor, dtype: Any, transport: Transport, to_owners: bool
    ) -> None:
        self._codec, self._transport, self._to_owners = codec, transport, to_owners
        self._sample, self._dtype, self._config = sample, dtype, Config(codec=codec.name)
        self._sent, self.idle_share = 0, 1.0

    def cost_of(self, count: int, syncs: int) -> tuple[float, float, float]:
        """The seconds, the bytes sent and the bytes of memory for that many values.

        They travel in that many overlapped syncs, if any.
        """
        transport, config, for_buckets = self._transport, self._config, 0.0
        if transport.blocks and (syncs := largest([syncs], transport)[0]):
            # Overlap cuts a small model into more buckets than the rehearsed sum has chunks, and
            # each call takes the processor from the backward pass.
            buckets = min(FEWEST_BUCKETS * syncs, count // FEWEST_VALUES)
            chunk = chunk_tiles_for(self._codec, transport, SMALL_BUCKET_MB, transport.size) * TILE
            one_call = self._seconds_for(TILE * transport.size) / 2  # The other is for the flags.
            for_buckets = max(0, buckets - divide_up(count, chunk)) * one_call
        size, seconds = grown_until_slow(self._seconds_for, min(count, _MOST_GRADIENTS))
        shares = shares_of(transport, config)
        bucket = min(4 * count, bucket_mb_for(config, transport, shares, self._to_owners) * 2**20)
        has_kernels = self._codec.has_kernels(self._sample)
        memory = bucket * buckets_held(shares if shares > 1 else 0, self._codec, False, has_kernels)
        return seconds * count / size + for_buckets, self._sent * count / size, memory

    def _seconds_for(self, count: int) -> float:
        transport, ranks = self._transport, self._transport.size
        width = -(-count // ranks)
        copies = [self._sample] * -(-width * ranks // len(self._sample))
        values = tensors.narrow(paddle.concat(copies), 0, width * ranks).astype(self._dtype)
        packer = packer_for(self._codec, tensors.cut(values, [width] * ranks))
        matrices, how = [Matrix(1, width)] * ranks, (transport, 1 / ranks, self._config)

        def sync() -> None:
            largest([0], transport)  # A step's ranks first agree on its flags.
            if self._to_owners:
                self._sent = sum_to_owners(packer, matrices, range(ranks), *how)
            else:
                self._sent = sum_to_all(packer, matrices, *how)

        started, worked = time.perf_counter(), time.process_time()
        seconds = seconds_for(sync, transport, runs=_RUNS)
        if transport.blocks:  # On a fast link, the processor is busy with the copies.
            busy = (time.process_time() - worked) / (time.perf_counter() - started)
            self.idle_share = max(0.0, 1 - busy)
        return seconds


def _time_links(world: Transport) -> Links:
    hosts, whole = ranks_by_host(world), seconds_per_byte(world, _PROBE_BYTES)
    if len(hosts) == 1:
        return Links(whole, 0.0)
    inside = subgroup(world, next(ranks for ranks in hosts if world.rank in ranks))
    own = seconds_per_byte(inside, _PROBE_BYTES) if inside else 0.0
    return Links(max(gather_json(own, world)), whole)


def _lanes_of_all_members(flows: Mapping[Lane, Flow], world: Transport) -> list[Lane]:
    """The lanes that each of their ranks would rehearse, in one order on all ranks."""
    own = sorted(
        lane
        for lane, flow in flows.items()
        if is_compressible(lane) and flow.values and flow.dtype in tensors.ELEMENTS
    )
    told = [set(map(Lane.parse, lanes)) for lanes in gather_json(own, world)]
    return [lane for lane in own if all(lane in told[rank] for rank in lane.ranks)]


def _token_costs(flows: Mapping[Lane, Flow], world: Transport) -> list[TokenCost]:
    """Rehearse each kind of activations once on each of its groups, with its largest call."""
    lanes: dict[tuple[str, ...], list[Lane]] = defaultdict(list)
    for lane, flow in flows.items():
        if flow.tokens.count:
            lanes[lane.kind, key_of(flow.group)].append(lane)
    told, costs = gather_json(list(lanes), world), []
    for key in sorted(lanes):
        flow = flows[lanes[key][0]]
        if all(list(key) in told[rank] for rank in flow.group.ranks):
            transport, tokens = Transport(flow.group), flow.tokens
            width, size = largest([tokens.width, tensors.size_of(tokens.dtype)], transport)
            codec, dtype = (
                token_codec("int8", width),
                paddle.bfloat16 if size == 2 else paddle.float32,
            )
            stock, ours = time_exchange(transport, codec, dtype, tokens.count)
            for lane in lanes[key]:
                share = flows[lane].tokens.sent / flows[lane].sent if flows[lane].sent else 1.0
                costs.append(
                    TokenCost(
                        lane, 1 - share + share * ours / stock, 2 * tokens.count * codec.nbytes
                    )
                )
    return costs


def _count_for_us(lane: Lane, flows: Mapping[Lane, Flow], lanes: Sequence[Lane]) -> int:
    """The values that a lane's collectives take in a step."""

    def count(one: Lane) -> float:
        passes = 1 if one.route == "shards" else 2
        return flows[one].values * len(one.ranks) / (len(one.ranks) - 1) / passes

    sharding = {one.ranks for one in flows if one.kind == "weights"}
    sharded = [one for one in lanes if one.kind == "gradients" and one.ranks in sharding]
    if sharded and lane.kind == "gradients" and lane not in sharded:
        # Between sharding groups, qcomm sends only the shard that a rank owns.
        return int(min(count(lane), sum(count(one) / len(one.ranks) for one in sharded)))
    return int(count(lane))


def _weight_costs(
    lane: Lane,
    flow: Flow,
    count: int,
    before: Tensor | None,
    after: Tensor | None,
    transport: Transport,
) -> list[Cost]:
    """The cost of lossless weights."""
    size = 0
    if before is not None and after is not None:
        size = len(after) if before.shape == after.shape else 0
    size = -largest([-size], transport)[0] // transport.size * transport.size
    if not size:
        return []
    samples = tuple(tensors.narrow(sample, 0, size) for sample in (before, after))
    job = WeightUpdates(Config(weights=LOSSLESS), size, transport, samples)
    seconds, bits = job.measure()
    sent = count * bits / 8 * (transport.size - 1) / transport.size
    memory = COPY_BYTES * count / transport.size
    return [Cost(lane, LOSSLESS, seconds * count / size, sent, memory, flow.sent)]


def _protection(codec: FlatCodec, parameters: Sequence[Parameter]) -> _Protection:
    ladder, bits, values, worst = ladder_for(codec), 0.0, 0, (0.0, "")
    for parameter in parameters:
        if (gradient := _gradient_of(parameter)) is not None:
            shape, matrix = parameter.tensor.shape, parameter.matrix(codec)
            if errors := estimate(gradient, shape, matrix, ladder.measured).errors:
                rung = ladder.rung_for(errors)
                bits += ladder.codecs[rung].bits * parameter.count
                values += parameter.count
                worst = max(worst, (ladder.error_at(rung, errors), parameter.name))
    return _Protection(bits / values / codec.bits if values else 1.0, *worst)


def _gradient_of(parameter: Parameter) -> Tensor | None:
    """The gradient, if this rank holds it as dense floats."""
    gradient = parameter.gradient
    if gradient is None or gradient.is_selected_rows() or not tensors.has_memory(gradient):
        return None
    is_usable = gradient.dtype in tensors.ELEMENTS and tensors.count_of(gradient) == parameter.count
    return tensors.dense(gradient) if is_usable and gradient.ndim else None


def _gradient_sample(parameters: Sequence[Parameter]) -> Tensor:
    found = [one for one in map(_gradient_of, parameters) if one is not None]
    parts = [part.astype("float32") for part in _starts_of(found, _MOST_GRADIENTS)]
    # A rank that holds no gradient at this point still takes part.
    return paddle.concat([*parts, paddle.linspace(-1, 1, 1 << 14)])


def _weight_sample(parameters: Sequence[Parameter]) -> Tensor | None:
    """Some of each weight that all ranks of a sharding group hold, in the main dtype."""
    weights = [one.tensor for one in parameters if not is_never_synced(one.tensor)]
    weights = [one for one in weights if one.dtype in tensors.ELEMENTS and tensors.has_memory(one)]
    if not weights:
        return None
    dtype = max(weights, key=tensors.count_of).dtype
    alike = [weight.detach() for weight in weights if weight.dtype == dtype and weight.ndim]
    return tensors.copy_of(paddle.concat(_starts_of(alike, _MOST_WEIGHTS)))


def _starts_of(values: Sequence[Tensor], most: int) -> list[Tensor]:
    """The same share of each tensor, with about `most` values in all, on the job's device."""
    share = min(1, most / max(1, sum(map(tensors.count_of, values))))
    place = paddle.zeros([1]).place
    flat = [tensors.dense(tensor).reshape([-1]) for tensor in values]
    starts = (tensors.narrow(one, 0, max(1, int(share * len(one)))) for one in flat)
    return [tensors.moved_to(start, place) for start in starts]
