"""A job's channels for activations, with what the hooks need to use them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakSet

import paddle
from paddle import nn

from ...codecs.tokens import token_codec
from ...collectives.tokens import ALL_TO_ALL, Started
from ...comm.flags import largest
from ...comm.transport import Transport
from ...compression.activation_channel import ActivationChannel
from ...compression.policy import Policy
from ...config.names import AUTO
from ...paddle_compat import tensors
from ...paddle_compat.activation_sites import Site, unreached_paths
from ...paddle_compat.collective_calls import group_of, kind_by_group
from ...paddle_compat.topology import Topology
from ...serialization.schemas import ActivationsState, validated

_TYPICAL_WIDTH, _TYPICAL_TOKENS = 2048, 2048
"""What `auto` tries on a pipeline, whose stages cannot meet once they know their tensors."""


class Activations:
    """Sends the kinds of activations that the policy's config names. It listens to `ACTIVATIONS`.

    `is_on` is asked before each exchange.
    """

    def __init__(self, policy: Policy, is_on: Callable[[], bool] = lambda: True) -> None:
        settings, self._is_on = policy.config.activation_settings, is_on
        self.channels = {kind: ActivationChannel(kind, settings[kind], policy) for kind in settings}
        self.topology = Topology.current()
        self._models: WeakSet[nn.Layer] = WeakSet()
        self._transports: dict[tuple[Any, bool], Transport | None] = {}
        self._kinds: dict[Any, str] = {}
        self._started: list[Started] = []
        self._has_16_bits = self._has_loaded = False

    def add_model(self, model: nn.Layer) -> None:
        """Follow a model's training mode. Under a pipeline, all stages call it together."""
        self._models.add(model)
        self.topology, self._kinds = Topology.current(), {}
        floats = [one for one in model.parameters() if one.dtype in tensors.ELEMENTS]
        self._has_16_bits = any(weight.element_size() == 2 for weight in floats)
        self._choose_for_pipeline()

    def share_choices(self) -> None:
        """Give the stages that had no state to load the others' choice. All ranks call it."""
        if (channel := self.channels.get("pipeline")) and not self._has_loaded:
            channel.chosen.clear()
        self._choose_for_pipeline()

    def _choose_for_pipeline(self) -> None:
        channel = self.channels.get("pipeline")
        if channel and channel.setting == AUTO and self.topology.pipeline > 1:
            transport = Transport(self.topology.pipeline_group)
            dtype = (
                paddle.bfloat16 if largest([self._has_16_bits], transport)[0] else paddle.float32
            )
            codec = token_codec(channel.codec_name, _TYPICAL_WIDTH)
            channel.choose(transport, codec, dtype, _TYPICAL_TOKENS)

    def channel_for(self, site: Site, group: Any) -> ActivationChannel | None:
        """The channel for a call from that site, or None if it stays as it is."""
        if not site.is_in_layer and self._models and not any(one.training for one in self._models):
            return None
        if not site.kind and group not in self._kinds:
            self._kinds[group] = kind_by_group(group.ranks, ALL_TO_ALL)
        channel = self.channels.get(site.kind or self._kinds[group])
        return channel if channel and self._is_on() else None

    def transport_for(self, process_group: Any, is_inline: bool) -> Transport | None:
        """A transport on the stream that the caller has asked for. None for a group of one."""
        if (key := (process_group, is_inline)) not in self._transports:
            group = group_of(process_group)
            transport = Transport(group) if group is not None and group.nranks > 1 else None
            if transport:
                transport.is_inline = is_inline and not transport.blocks
            self._transports[key] = transport
        return self._transports[key]

    def follow(self, task: Started) -> Started:
        """Make sure that the task's tokens are decoded by the next wait for the whole device."""
        self._started = [*(one for one in self._started if not one.is_decoded), task]
        return task

    def finish_started(self) -> None:
        started, self._started = self._started, []
        for one in started:
            one.wait()

    def describe(self) -> str:
        settings = {kind: channel.setting for kind, channel in self.channels.items()}
        ways = [
            f"{way} for {', '.join(kind for kind in settings if settings[kind] == way)}"
            for way in dict.fromkeys(settings.values())
        ]
        line = f"activations ({'; '.join(ways)})"
        paths = [pair for model in self._models for pair in unreached_paths(model)]
        if named := list(dict.fromkeys(path for kind, path in paths if kind in settings)):
            return f"{line}, but not those that pass {', nor '.join(named)}"
        return line

    def state_dict(self) -> dict[str, Any]:
        kinds = {
            kind: {
                "bytes_sent": channel.stats.bytes_sent,
                "stock_bytes": channel.stats.stock_bytes,
                "chosen": dict(channel.chosen),
            }
            for kind, channel in self.channels.items()
        }
        return {"version": ActivationsState.VERSION, "kinds": kinds}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        self._has_loaded = True
        for kind, saved in validated(ActivationsState, state, "the activations").kinds.items():
            if channel := self.channels.get(kind):
                channel.meter.resume(saved.model_dump(exclude={"chosen"}))
                channel.resume(saved.chosen, [self.topology.pipeline_group])
