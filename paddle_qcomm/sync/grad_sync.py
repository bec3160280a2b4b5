"""`GradSync`: drives a strategy from a training loop of your own."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from paddle import nn

from ..compression.meter import Stats
from ..config import ConfigLike
from ..hooks.wrappers import is_group_sharded, model_inside, sharded_parts
from .diloco.strategy import DiLoCoStrategy
from .factory import Job, data_parallel_part, make_strategy
from .own_state import StateLoader, own_state
from .report import describe_worst, say_once


class GradSync:
    """Averages a model's gradients over the ranks, quantized.

    Every rank must create it at the same point. Gradients start to travel during a backward pass
    outside `no_sync()`, and are off their parameters until `wait()` returns.

    Args:
        model: A layer. A `paddle.DataParallel` stops syncing by itself until `close()`.
        config: A codec's name, the path of a YAML file, a dict or a `Config`.
        group: The ranks to average over. By default, all of them.
        broadcast: Whether to copy the first rank's weights to the others.
        scaler: With fp16, the `GradScaler`. Call `wait()` before it unscales.
        optimizer: With `diloco`, the optimizer. Call `step()` after each of its steps, and
            `finish()` at the end. Under sharding, the sharded optimizer. The sync then follows
            Paddle's own calls, `wait()` does nothing, and only `diloco` needs `step()`.

    Raises:
        ValueError: On every rank, if a config is bad, or if configs or parameters differ.
        TypeError: If `model` is no layer, or `diloco` has no optimizer.
        NotImplementedError: Under sharding, without the optimizer.

    Example:
        >>> sync = qcomm.GradSync(model, "int8")
        >>> model(batch).backward()
        >>> sync.wait()
        >>> optimizer.step()
    """

    def __init__(
        self,
        model: nn.Layer,
        config: ConfigLike = "int8",
        *,
        group: Any = None,
        broadcast: bool = True,
        scaler: Any = None,
        optimizer: Any = None,
    ) -> None:
        if not isinstance(model, nn.Layer):
            raise TypeError(f"GradSync takes a paddle.nn.Layer, not {type(model).__name__}")
        job = Job("GradSync", model, optimizer, scaler, group=group, broadcast=broadcast)
        if optimizer is not None and is_group_sharded(model):
            inner, wrapper, _, topology = sharded_parts(model)
            job = replace(job, model=inner, sharded=wrapper, topology=topology)
        elif optimizer is not None and job.topology.sharding > 1:
            job = replace(job, model=model_inside(model), sharded=model)
        self._strategy = make_strategy(job, config)
        self._island = data_parallel_part(self._strategy) if job.sharded is None else None
        self.config, self._closed = self._strategy.channel.config, False
        self._loader = StateLoader(self._strategy)

    @property
    def stats(self) -> Stats:
        """This rank's bytes, time and error so far."""
        self._strategy.channel.meter.read_events()
        return self._strategy.channel.stats

    @property
    def activation_stats(self) -> dict[str, Stats]:
        """The same for each kind of activations that the config names."""
        channels = self._strategy.activations.channels if self._strategy.activations else {}
        return {kind: channel.stats for kind, channel in channels.items()}

    def per_weight_errors(self) -> dict[str, float]:
        """Tell how much of each gradient the codec loses, as Adam sees it.

        Returns:
            By name, the latest estimate for each parameter that travels compressed.
        """
        return self._strategy.channel.protection.errors()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Let gradients accumulate on this rank. Inside the block, `wait()` does nothing."""
        with self._island.no_sync() if self._island else nullcontext():
            yield

    def wait(self) -> None:
        """Average the gradients. A parameter that no rank used keeps `grad is None`.

        Raises:
            RuntimeError: After `close()`, or if a gradient was changed while it travelled.
        """
        if self._closed:
            raise RuntimeError("this GradSync is closed, so it no longer averages gradients")
        if self._island and not self._island.guard.is_accumulating:
            self._strategy.before_update()

    def step(self) -> None:
        """Count a local step of `diloco`. Call it after each optimizer step, also a skipped one.

        Raises:
            RuntimeError: If a weight has been unfrozen since the start.
        """
        if self._island or self.config.diloco:
            self._strategy.after_update()

    def finish(self) -> None:
        """With `diloco` or quantized weights, give all ranks the same, exact weights.

        Call it before you save the model."""
        self._strategy.finish()

    def state_dict(self) -> dict[str, Any]:
        """The state to save with a checkpoint.

        Returns:
            This rank's own. With `diloco`, it includes the rank's weights and optimizer state.
        """
        return own_state(self._strategy)

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume. Call it on every rank or on none. With `diloco`, a whole island may leave it out.

        Args:
            state: What `state_dict()` returned on this rank. With `diloco`, a rank that the saved
                job did not have takes the state of any rank with the same shard.

        Raises:
            ValueError: If the state is damaged, newer than this release, or of another model.
                If it holds another rank's error feedback or weights, all ranks raise one in the
                next step.
        """
        self._loader.load(state)
        self.config = self._strategy.channel.config  # DiLoCo keeps the saved run's settings.

    def close(self) -> None:
        """Remove the hooks, and let a `DataParallel` model sync by itself again."""
        is_apart = isinstance(self._strategy, DiLoCoStrategy) and not self._strategy.outer.is_shared
        if is_apart and not (self._closed or sys.exc_info()[0]):
            warnings.warn("ranks keep different weights, as finish() was not called", stacklevel=2)
        if not self._closed and (worst := describe_worst(self._strategy)):
            say_once(worst)
        self._closed = True
        self._strategy.close()

    def __str__(self) -> str:
        return self._strategy.first_line()
