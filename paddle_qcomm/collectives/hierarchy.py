"""Sums that are exact inside each host, and quantized only between hosts.

The values are divided among inter-host groups. Such a group has the rank with the same local rank
on each host. It gets its host's exact sum of the group's share, and sends it to other hosts.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

import paddle
from paddle import Tensor

from ..codecs.guard import Guard
from ..codecs.interned import interned
from ..codecs.packers import Packer, ceiling_for, packer_for
from ..codecs.pieces import Matrix
from ..codecs.views import Views
from ..comm.groups import ranks_by_host, subgroup
from ..comm.tasks import Finished
from ..comm.transport import Hosts, Transport, ring_bytes
from ..config import Config
from ..kernels.formats import TILE
from .inside_host import InsideHost
from .pipeline import InFlight, Job, finish, run_pipelined
from .plans.bucket_size import BucketSize, bucket_size_for, chunk_tiles_for
from .plans.hosts import HostBucket, OwnedBucket, plan_for_all, plan_for_owners
from .plans.memory_budget import Budget, budget_for_single_calls
from .quantized import Observer, chunk_and_part_tiles, observers_for, quantized_sum
from .to_owners import reduce_to_owners

# A further one makes the compute stream wait for the first, which bounds the memory held.
_BUCKETS_STARTED_TOGETHER = 2


def hosts_of(transport: Transport, config: Config) -> Hosts | None:
    """The group's hosts, or None for a flat sum. At its first call, all ranks must take part."""
    if not config.hierarchy or transport.size < 3:
        return None
    if not transport.agreed.hosts and 1 < len(members := ranks_by_host(transport)) < transport.size:
        transport.agreed.hosts = make_host_groups(transport, members)
    return transport.agreed.hosts


def shares_of(transport: Transport, config: Config) -> int:
    """Into how many shares a bucket would be divided. It makes no group."""
    members = ranks_by_host(transport)
    return min(map(len, members)) if config.hierarchy and len(members) > 1 else 1


def make_host_groups(transport: Transport, members: list[list[int]]) -> Hosts:
    host = next(at for at, ranks in enumerate(members) if transport.rank in ranks)
    local_rank = members[host].index(transport.rank)
    group = [ranks[local_rank] for ranks in members] if local_rank < min(map(len, members)) else []
    inside, between = subgroup(transport, members[host]), subgroup(transport, group)
    if inside:
        inside.is_inside_host = True
        inside.own_stream = paddle.device.Stream() if inside.is_inline else None
    return Hosts(members, host, local_rank, inside, between)


def route_name(transport: Transport, config: Config, to_owners: bool) -> str:
    """Words for the route that `hosts_of` has found. It calls no other rank."""
    hosts = transport.agreed.hosts if config.hierarchy else None
    peers = len(hosts.members) if hosts else transport.size
    name = "all-gather" if peers == 2 else "all-to-all + all-gather"
    name = "all-to-all to the owners" if to_owners else name
    if hosts is None:
        return name
    return f"{name} between {peers} {hosts.units}, exact inside each"


def sum_to_all(
    packer: Packer,
    matrices: Sequence[Matrix],
    transport: Transport,
    factor: float,
    config: Config,
    observer: Observer = None,
    in_flight: InFlight | None = None,
    budget: Budget | None = None,
) -> int:
    """`quantized_sum` by the best route. Returns the bytes that cross this rank's slow link.

    With `in_flight`, the sums may be there only after its `wait()`. Without a `budget`, it has
    that of a single call.
    """
    hosts, budget = hosts_of(transport, config), budget or budget_for_single_calls(transport)
    size = bucket_size_for(packer, matrices, config, transport, budget, hosts)
    if hosts is None:
        return quantized_sum(packer, matrices, transport, factor, size, observer)
    common, peers = _SumOverHosts(packer, hosts, factor), len(hosts.members)
    uncut = BucketSize(size.full_mb, size.full_mb)  # Each share is within the budget already.

    def job(bucket: HostBucket, watching: Observer) -> Job:
        total = yield from common.inside.sum(bucket, common.factor_inside)
        if hosts.between and total is not None and bucket.shares[hosts.local_rank]:
            share = *common.share(bucket, total), hosts.between, common.factor_between
            quantized_sum(*share, uncut, watching)
        yield from common.inside.gather(bucket, total, ceiling_for(factor))

    sizes, shards = chunk_and_part_tiles(packer, transport, size, peers), peers if peers > 2 else 1
    plan = plan_for_all(
        interned(matrices), *sizes, hosts.group_count, shards, common.inside.carrier
    )
    _run(list(map(job, plan, observers_for(len(plan), observer))), transport, in_flight, 1)
    return ring_bytes(packer.codec.nbytes(sum(sum(bucket.counts) for bucket in plan)), peers)


def sum_to_owners(
    packer: Packer,
    matrices: Sequence[Matrix],
    owners: Sequence[int],
    transport: Transport,
    factor: float,
    config: Config,
    observer: Observer = None,
    in_flight: InFlight | None = None,
    budget: Budget | None = None,
) -> int:
    """`reduce_to_owners` by the best route. Returns the bytes that cross this rank's slow link."""
    hosts, budget = hosts_of(transport, config), budget or budget_for_single_calls(transport)
    problem = packer, matrices, config, transport, budget, hosts
    size = bucket_size_for(*problem, to_owners=True, stays_in_flight=in_flight is not None)
    if hosts is None:
        how = factor, size.mb, observer, in_flight
        return reduce_to_owners(packer, matrices, owners, transport, *how)
    common = _SumOverHosts(packer, hosts, factor)

    def job(bucket: OwnedBucket, watching: Observer) -> Job:
        total = yield from common.inside.sum(bucket, common.factor_inside)
        crossing = in_flight and InFlight()
        if hosts.between and total is not None and bucket.shares[hosts.local_rank]:
            share = *common.share(bucket, total, bucket.targets), bucket.targets, hosts.between
            how = size.full_mb, watching, crossing, bucket.is_relayed
            reduce_to_owners(*share, common.factor_between, *how)
        if crossing:
            yield
            yield crossing
        ceiling = ceiling_for(factor)
        yield from common.inside.hand_out(bucket, total, bucket.wanted, bucket.broadcast, ceiling)

    layout = interned(matrices), interned(owners), hosts.member_tuples, transport.rank
    share_tiles = chunk_tiles_for(packer.codec, transport, size.mb, len(hosts.members))
    chains, carrier = not transport.blocks and in_flight is None, common.inside.carrier
    plan = plan_for_owners(*layout, share_tiles, carrier, chains, bool(packer.residuals))
    jobs = list(map(job, plan, observers_for(len(plan), observer)))
    _run(jobs, transport, in_flight, _BUCKETS_STARTED_TOGETHER if in_flight else 1)
    return packer.codec.nbytes(TILE * sum(bucket.leaving_tiles for bucket in plan))


class _SumOverHosts:
    """What the buckets of one sum have in common."""

    def __init__(self, packer: Packer, hosts: Hosts, factor: float) -> None:
        self._packer, self._hosts, self.inside = packer, hosts, InsideHost(packer.values, hosts)
        peers, self._ranks_inside = len(hosts.members), len(hosts.members[hosts.host])
        # An average starts inside, since a host's sum could overflow a 16-bit codec.
        self.factor_between = 1.0 if factor == 1 else 1 / peers
        self.factor_inside = factor / self.factor_between

    def share(
        self, bucket: HostBucket, total: Tensor, targets: Sequence[int] = ()
    ) -> tuple[Packer, Sequence[Matrix]]:
        """The host's sum of this rank's share. A piece for this host has no residual."""
        own, residuals = bucket.shares[self._hosts.local_rank], []
        if self._packer.residuals:
            residuals = [
                total if target == self._hosts.host else self._packer.residual_of(piece)
                for piece, target in zip_longest(own, targets)
            ]
        runs, matrices = bucket.flat_share(self._hosts.local_rank)
        if guard := self._packer.guard:
            limits = [guard.limits[piece.index] for piece in own]
            guard = Guard(limits, *guard[1:]).of_sums(self._ranks_inside, self.factor_inside)
        return packer_for(self._packer.codec, Views([total], runs), residuals, guard), matrices


def _run(
    jobs: Sequence[Job], transport: Transport, in_flight: InFlight | None, together: int
) -> None:
    """Run the jobs: as one crosses the link, the next is summed and the last is handed out."""
    if transport.blocks:
        run_pipelined(list(map(_with_link_as_wire, jobs)), 3, calls_block=True)
        return
    if in_flight is None and len(jobs) == 1:
        return finish(jobs[0])
    running = in_flight or InFlight()
    for start in range(0, len(jobs), together):
        running.start(jobs[start : start + together])
    if in_flight is None:
        running.wait()


def _with_link_as_wire(job: Job) -> Job:
    """The job for blocking calls: those inside the host go with the kernels, on their thread."""
    next(job)
    next(job).wait()
    yield
    next(job)
    yield Finished()
    next(job).wait()
    next(job, None)
