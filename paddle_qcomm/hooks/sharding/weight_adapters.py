"""Takes over the places where Paddle's sharding sends weights.

Paddle's own code still decides which weights travel, and when.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

import paddle.distributed as dist
from paddle import Tensor

from ...paddle_compat.versions import require
from ..optimizers import preceded_by
from ..swap import swapped, wrapped


class WeightSender(Protocol):
    """What sends the weights in Paddle's place. `stock` makes Paddle's own call."""

    @property
    def can_overlap(self) -> bool: ...
    def batch(self, may_overlap: bool = False) -> AbstractContextManager[None]: ...
    def updating(self) -> AbstractContextManager[None]: ...
    def broadcast(self, tensor: Tensor, owner: int, group: Any, stock: Any) -> Any: ...
    def note_stock_broadcast(self, tensor: Tensor, group: Any) -> None: ...
    def all_gather(self, buffer: Tensor, group: Any, stock: Any) -> Any: ...
    def gather_layer(self, weight: Tensor, own: Tensor, group: Any, stock: Any) -> Any: ...


@contextmanager
def broadcasts_taken_over(
    sender: WeightSender, optimizer: Any, sends: str, updates: Sequence[str]
) -> Iterator[None]:
    """Takes over the broadcasts of stages 1 and 2. `sends` and `updates` name optimizer methods."""

    def broadcast(stock: Any, tensor: Tensor, src: int, group: Any, sync_op: bool = True) -> Any:
        call = partial(stock, tensor, src, group, sync_op)
        return sender.broadcast(tensor, group.ranks.index(src), group, call)

    def send(stock: Callable[[], None]) -> None:
        may_overlap = getattr(optimizer, "_broadcast_overlap", False)
        with sender.batch(may_overlap), wrapped(dist, "broadcast", broadcast):
            stock()

    with wrapped(optimizer, sends, send), _told_of_updates(sender, optimizer, updates):
        yield


def broadcasts_counted(
    sender: WeightSender, optimizer: Any, sends: str
) -> AbstractContextManager[None]:
    """Counts the broadcasts in one of the optimizer's methods, and leaves them as they are."""

    def broadcast(stock: Any, tensor: Tensor, src: int, group: Any, **options: Any) -> Any:
        sender.note_stock_broadcast(tensor, group)
        return stock(tensor, src, group, **options)

    def send(stock: Callable[[], None]) -> None:
        with wrapped(dist, "broadcast", broadcast):
            stock()

    return wrapped(optimizer, sends, send)


class _StandIn:
    """An object of Paddle's, but for some attributes."""

    def __init__(self, real: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


@contextmanager
def buffer_gathers_taken_over(sender: WeightSender, optimizer: Any, kind: type) -> Iterator[None]:
    """Takes over `split_param`'s gathers. Its buffers, of class `kind`, call a process group."""
    require(optimizer, "_comm_buffer_list")
    started: dict[int, Any] = {}
    """The task of each buffer that has left before Paddle asked for it, by the buffer's id."""

    def with_gather(buffer: Any, all_gather: Callable[[Tensor, Tensor], Any]) -> Any:
        group = buffer._comm_group
        calls = _StandIn(group.process_group, all_gather=all_gather)
        return swapped(buffer, "_comm_group", _StandIn(group, process_group=calls))

    def send(stock: Any, buffer: Any, *args: Any, **kwargs: Any) -> Any:
        group, tasks = buffer._comm_group, []

        def all_gather(own: Tensor, whole: Tensor) -> Any:
            call = partial(group.process_group.all_gather, own, whole)
            tasks.append(sender.all_gather(whole, group, call))
            return tasks[-1]

        with sender.batch(), with_gather(buffer, all_gather):
            stock(buffer, *args, **kwargs)
        return tasks[-1] if tasks else None

    def sync_params(stock: Any, buffer: Any, *args: Any, **kwargs: Any) -> None:
        if not any(buffer is ours for ours in optimizer._comm_buffer_list):
            return stock(buffer, *args, **kwargs)
        if kwargs.get("sync", True) or not sender.can_overlap:
            send(stock, buffer, *args, **kwargs)
            return None
        # Paddle asks for one buffer after another during the forward pass. All leave at the first,
        # so that the host waits for their sizes once, and before that pass.
        if id(buffer) not in started:
            with sender.batch(may_overlap=True):
                for one in optimizer._comm_buffer_list:
                    started[id(one)] = send(stock, one, sync=False, param2task={})
        task = started.pop(id(buffer))
        with with_gather(buffer, lambda own, whole: task):
            return stock(buffer, *args, **kwargs)

    def send_all(stock: Callable[[], None]) -> None:
        with sender.batch(getattr(optimizer, "_all_gather_overlap_forward", False)):
            stock()

    with (
        wrapped(kind, "sync_params", sync_params),
        wrapped(optimizer, "_sharding_sync_parameters", send_all),
        preceded_by(optimizer, "step", lambda *_, **__: started.clear()),
        _told_of_updates(sender, optimizer, ["step"]),
    ):
        yield


@contextmanager
def layer_gathers_taken_over(sender: WeightSender, model: Any, module: Any) -> Iterator[None]:
    """Takes over stage 3's gathers of a layer's weights, which functions in `module` make."""
    require(module, "_all_gather")
    ours, state = set(map(id, model.parameters())), SimpleNamespace(is_saving=False)

    def gather_layer(stock: Any, weights: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        if state.is_saving or not ours.issuperset(map(id, weights)):
            return stock(weights, *args, **kwargs)
        # After two forward passes, Paddle prefetches a layer twice and forgets the first gather,
        # which would then write to freed memory.
        for weight in weights:
            if weight.status != "all" and weight.name in model._task_flow.full_param:
                model._task_flow.full_param[weight.name][1].wait()

        def all_gather(stock: Any, own: Tensor, size: int, group: Any) -> Any:
            weight = next(weight for weight in weights if weight.fw_storage is own)
            return sender.gather_layer(weight, own, group, partial(stock, own, size, group))

        with wrapped(module, "_all_gather", all_gather):
            return stock(weights, *args, **kwargs)

    def gather_for_saving(stock: Any, *args: Any, **kwargs: Any) -> Any:
        with swapped(state, "is_saving", True):
            return stock(*args, **kwargs)

    with (
        wrapped(module, "_allgather_buffer", gather_layer),
        wrapped(model, "get_all_parameters", gather_for_saving),
    ):
        yield


@contextmanager
def _told_of_updates(sender: WeightSender, optimizer: Any, names: Sequence[str]) -> Iterator[None]:
    def update(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with sender.updating():
            return stock(*args, **kwargs)

    with ExitStack() as stack:
        for name in names:
            stack.enter_context(wrapped(optimizer, name, update))
        yield
