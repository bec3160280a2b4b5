"""Under DiLoCo, the ranks that still sync at every step, and those that meet at an outer step."""

from __future__ import annotations

import copy
from dataclasses import replace

from ...collectives.hierarchy import make_host_groups
from ...comm.flags import gather_json, name_ranks
from ...comm.groups import ranks_by_host, subgroup
from ...comm.roll_call import RollCall
from ...comm.transport import Transport
from ...config import DiLoCo
from ...paddle_compat.topology import Topology


class Islands:
    """Groups the replicas into islands. A replica is one rank, or a sharding group."""

    def __init__(self, world: Transport, settings: DiLoCo, topology: Topology) -> None:
        self.world, self._timeout, is_sharded = world, settings.timeout, topology.sharding > 1
        self._roll_calls: list[RollCall] = []
        groups = [[rank] for rank in range(world.size)]
        if is_sharded:
            groups = gather_json(topology.sharding_group.ranks, world)
        self.replicas = [list(ranks) for ranks in sorted(set(map(tuple, groups)))]
        """The ranks of each replica, in the order of `peers`."""
        self.ranks = _ranks_by_island(world, settings.island, self.replicas)
        self.number = next(at for at, ranks in enumerate(self.ranks) if world.rank in ranks)
        self.peers = Transport(topology.data_group) if is_sharded else world
        """The ranks that update the same weights as this one, one from each replica."""
        self.members = [
            [at for at, replica in enumerate(self.replicas) if replica[0] in ranks]
            for ranks in self.ranks
        ]
        """For each island, its ranks in `peers`."""
        self._hosts = ranks_by_host(self.peers)
        self.own = subgroup(self.peers, self.members[self.number])
        """The peers in this island, if there are others."""

    def crossing(self, transport: Transport) -> Transport:
        """A view of all peers, in which an island sends each value out only once."""
        if len(self.members) == transport.size or 1 < len(self._hosts) < len(self.members):
            return transport  # The route between hosts does that already.
        view = copy.copy(transport)
        units = "hosts" if self.members == self._hosts else "islands"
        islands = replace(make_host_groups(transport, self.members), units=units)
        view.agreed = replace(transport.agreed, hosts=islands)
        return view

    def roll_call(self, transport: Transport) -> RollCall:
        advice = "Look for the cause there. If a site is only slow, raise `diloco.timeout`."
        self._roll_calls.append(made := RollCall.of(transport, self._timeout, advice))
        return made

    def set_timeout(self, seconds: float) -> None:
        self._timeout = seconds
        for roll_call in self._roll_calls:
            roll_call.seconds = seconds


def _ranks_by_island(
    world: Transport, size: int | str, replicas: list[list[int]]
) -> list[list[int]]:
    if size == 1:
        islands = replicas
    elif isinstance(size, str):
        islands = ranks_by_host(world)
    elif world.size % size and size < world.size:
        raise ValueError(f"diloco.island = {size} does not divide the {world.size} ranks")
    else:
        ranks = list(range(world.size))
        islands = [ranks[first : first + size] for first in ranks[::size]]
    if len(replicas) == 1 and world.size > 1:
        raise ValueError(
            f"all {world.size} ranks are one island, since they shard one model. Set the sharding "
            "degree to the number of ranks at one site, or remove `diloco`."
        )
    if len(islands) == 1:
        raise ValueError(
            f"with diloco.island = {size}, all {world.size} ranks are one island, which has "
            "no other to sync with. Choose smaller islands, or remove `diloco`."
        )
    island_of = {rank: number for number, ranks in enumerate(islands) for rank in ranks}
    for replica in replicas:
        if len({island_of[rank] for rank in replica}) > 1:
            raise ValueError(
                f"diloco.island = {size} splits the sharding group of {name_ranks(replica)}. "
                "Leave `island` out, and each sharding group is one island."
            )
    return islands
