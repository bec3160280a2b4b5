"""What the hooks on activations need of the code that owns their channels."""

from __future__ import annotations

from typing import Any, Protocol

from ...collectives.tokens import Started
from ...comm.transport import Transport
from ...compression.activation_channel import ActivationChannel
from ...paddle_compat.activation_sites import Site
from ...paddle_compat.topology import Topology


class Sender(Protocol):
    topology: Topology

    def channel_for(self, site: Site, group: Any) -> ActivationChannel | None: ...
    def transport_for(self, process_group: Any, is_inline: bool) -> Transport | None: ...
    def follow(self, task: Started) -> Started: ...
    def finish_started(self) -> None: ...
