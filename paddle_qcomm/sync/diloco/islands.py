"""Under DiLoCo, the ranks that still sync at every step."""

from __future__ import annotations

import copy
from dataclasses import replace

from ...collectives.groups import ranks_by_host, subgroup
from ...collectives.hierarchy import arranged
from ...collectives.transport import Transport
from ...config import DiLoCo


class Islands:
    def __init__(self, world: Transport, settings: DiLoCo) -> None:
        self._hosts, size = ranks_by_host(world), settings.island
        if isinstance(size, str):
            self.members = self._hosts
        elif world.size % size and size < world.size:
            raise ValueError(f"diloco.island = {size} does not divide the {world.size} ranks")
        else:
            ranks = list(range(world.size))
            self.members = [ranks[first : first + size] for first in ranks[::size]]
        if len(self.members) == 1:
            raise ValueError(
                f"with diloco.island = {size}, all {world.size} ranks are one island, which has "
                "no other to sync with. Choose smaller islands, or remove `diloco`."
            )
        own = next(ranks for ranks in self.members if world.rank in ranks)
        self.own = subgroup(world, own)

    def crossing(self, transport: Transport) -> Transport:
        """A view of all ranks, in which an island sends each value out only once."""
        if len(self.members) == transport.size or 1 < len(self._hosts) < len(self.members):
            return transport  # The route between hosts does that already.
        view = copy.copy(transport)
        units = "hosts" if self.members == self._hosts else "islands"
        islands = replace(arranged(transport, self.members), units=units)
        view.agreed = replace(transport.agreed, hosts=islands)
        return view
