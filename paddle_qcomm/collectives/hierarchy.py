"""Sums that are exact inside each host, and quantized only between hosts.

The values are divided among inter-host groups. Such a group has the rank with the same local rank
on each host. It gets its host's exact sum of the group's share, and sends it to other hosts.
"""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import Tensor
from paddle.distributed import ReduceOp

from ..codecs.catalog import get_codec
from ..codecs.packers import Packer, ceiling_for, packer_for
from ..codecs.pieces import Matrix, TileRange, read_pieces, write_pieces
from ..config import Config
from ..kernels.formats import TILE
from ..paddle_compat import tensors
from .groups import ranks_by_host, subgroup
from .owner_plan import runs_by_owner, split
from .pipeline import InFlight, Job
from .plan import Tiles, divide_up, lay_out
from .quantized import Observer, bucket_tiles, observers_for, quantized_sum, ring_bytes
from .same_setup import agree_on_kernels
from .to_owners import reduce_to_owners
from .transport import Hosts, Transport


def hosts_of(transport: Transport, config: Config) -> Hosts | None:
    """None if the sum stays flat. At a group's first call, all its ranks must take part."""
    if not config.hierarchy or transport.size < 3:
        return None
    if not transport.agreed.hosts and 1 < len(members := ranks_by_host(transport)) < transport.size:
        transport.agreed.hosts = arranged(transport, members)
    return transport.agreed.hosts


def arranged(transport: Transport, members: list[list[int]]) -> Hosts:
    host = next(at for at, ranks in enumerate(members) if transport.rank in ranks)
    local_rank = members[host].index(transport.rank)
    group = [ranks[local_rank] for ranks in members] if local_rank < min(map(len, members)) else []
    inside, between = subgroup(transport, members[host]), subgroup(transport, group)
    return Hosts(members, host, local_rank, inside, between)


def route_name(transport: Transport, config: Config, to_owners: bool) -> str:
    """Of what `hosts_of` has found. It calls no other rank."""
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
    weight: float,
    config: Config,
    observer: Observer = None,
) -> int:
    """`quantized_sum` by the best route. Returns the bytes that cross this rank's slow link."""
    if (hosts := hosts_of(transport, config)) is None:
        return quantized_sum(packer, matrices, transport, weight, config.bucket_mb, observer)
    agree_on_kernels(packer.values[0], transport)
    tiles = Tiles(matrices)
    runs = tiles.runs(bucket_tiles(config.bucket_mb) * hosts.group_count)
    for run, watching in zip(runs, observers_for(len(runs), observer)):
        pieces = [list(tiles.pieces(*share)) for share in split(*run, hosts.group_count)]
        shares = _Shares(packer, pieces, hosts, weight)
        if hosts.between and shares.own:
            quantized_sum(
                shares.packer(), shares.matrices, hosts.between,
                shares.weight, config.bucket_mb, watching,
            )  # fmt: skip
        for group, laid_out in enumerate(shares.pieces):
            shares.hand_out(group, laid_out, to_others=True)
    return ring_bytes(_payload_bytes(packer, matrices), len(hosts.members))


def sum_to_owners(
    packer: Packer,
    matrices: Sequence[Matrix],
    owners: Sequence[int],
    transport: Transport,
    weight: float,
    config: Config,
    observer: Observer = None,
    in_flight: InFlight | None = None,
) -> int:
    """`reduce_to_owners` by the best route. Returns the bytes that cross this rank's slow link."""
    bucket_mb = config.bucket_mb
    if (hosts := hosts_of(transport, config)) is None:
        return reduce_to_owners(
            packer, matrices, owners, transport, weight, bucket_mb, observer, in_flight
        )
    agree_on_kernels(packer.values[0], transport)
    tiles, group_count, neighbors = Tiles(matrices), hosts.group_count, hosts.members[hosts.host]
    runs = runs_by_owner(tiles, owners, transport.size)
    host_of = {rank: host for host, ranks in enumerate(hosts.members) for rank in ranks}
    served = [
        [rank for ranks in hosts.members for rank in ranks[at::group_count]]
        for at in range(group_count)
    ]
    busiest = max(sum(runs[owner][1] - runs[owner][0] for owner in group) for group in served)
    rounds = divide_up(busiest, bucket_tiles(bucket_mb))

    def job(row: Sequence[tuple[int, int]], watching: Observer) -> Job:
        assert hosts is not None
        pieces = [
            [piece for owner in group for piece in tiles.pieces(*row[owner])] for group in served
        ]
        shares, crossing = _Shares(packer, pieces, hosts, weight), in_flight and InFlight()
        if hosts.between and shares.own:
            targets = [host_of[owners[piece.index]] for piece in shares.own]
            reduce_to_owners(
                shares.packer([target == hosts.host for target in targets]), shares.matrices,
                targets, hosts.between, shares.weight, bucket_mb, watching, crossing,
            )  # fmt: skip
        yield
        yield crossing
        for group, laid_out in enumerate(shares.pieces):
            wanted = [piece for piece in laid_out if owners[piece.index] == transport.rank]
            to_others = any(owners[piece.index] in neighbors[group_count:] for piece in laid_out)
            shares.hand_out(group, wanted, to_others)

    rows = zip(*(split(*run, rounds) for run in runs))
    jobs = list(map(job, rows, observers_for(rounds, observer)))
    if in_flight is None:
        for started in jobs:
            list(started)
    else:
        in_flight.start(jobs)
    leaving = [matrix for matrix, owner in zip(matrices, owners) if owner not in neighbors]
    return _payload_bytes(packer, leaving)


class _Shares:
    """Each inter-host group's pieces, as fp32. Making it sums each share on its group's rank."""

    def __init__(
        self, packer: Packer, pieces: Sequence[list[TileRange]], hosts: Hosts, weight: float
    ) -> None:
        self._source, self._hosts = packer, hosts
        self.pieces = [lay_out(share, get_codec("none"))[0] for share in pieces]
        self.own = self.pieces[hosts.local_rank] if hosts.between else []
        self.matrices = [Matrix(1, piece.count) for piece in self.own]
        self.weight = 1.0 if weight == 1 else 1 / len(hosts.members)
        for group, share in enumerate(self.pieces):
            if share:
                values = read_pieces(share, packer.values, _count_in(share))
                if hosts.inside:
                    hosts.inside.reduce(values, group, ReduceOp.SUM)
                if group == hosts.local_rank:
                    # An average starts here, since a host's sum could overflow a 16-bit codec.
                    self._sum = values if weight == 1 else values.scale_(weight / self.weight)

    def packer(self, stays: Sequence[bool] = ()) -> Packer:
        """For the host's sum of this rank's share. A piece that stays here has no residual."""
        values = [tensors.narrow(self._sum, *piece.span) for piece in self.own]
        residuals = [
            own if is_kept else self._source.residual_of(piece)
            for piece, own, is_kept in zip(self.own, values, stays or [False] * len(values))
            if self._source.residuals
        ]
        return packer_for(self._source.codec, values, residuals)

    def hand_out(self, group: int, wanted: Sequence[TileRange], to_others: bool) -> None:
        """Store an inter-host group's result in this rank's tensors."""
        hosts, share = self._hosts, self.pieces[group]
        if not share or not (to_others or group == hosts.local_rank):
            return
        device_of: Tensor = self._source.values[0]
        is_own = group == hosts.local_rank
        values = self._sum if is_own else tensors.empty(_count_in(share), paddle.float32, device_of)
        if to_others and hosts.inside:
            hosts.inside.broadcast(values, group)
        write_pieces(wanted, self._source.values, values, ceiling_for(self.weight))


def _count_in(share: Sequence[TileRange]) -> int:
    return sum(piece.tiles for piece in share) * TILE


def _payload_bytes(packer: Packer, matrices: Sequence[Matrix]) -> int:
    return sum(packer.codec.nbytes(matrix.tiles * TILE) for matrix in matrices)
