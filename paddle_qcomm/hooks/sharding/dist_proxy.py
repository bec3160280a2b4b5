"""What Paddle's sharding finds in place of `paddle.distributed`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, Protocol

import paddle.distributed as dist
from paddle import Tensor
from paddle.distributed import ReduceOp

from ...comm.tasks import Finished
from ...comm.transport import gather_bytes, ring_bytes
from ...compression.gradient_channel import GradientChannel
from ...paddle_compat.frames import object_of_caller
from ...paddle_compat.sharding_buffers import Gradient, in_storage
from ...paddle_compat.tensors import nbytes_of
from ..swap import SharedHook, swapped
from .weight_adapters import WeightSender

Locate = Callable[[Tensor], Sequence[Gradient]]


class StockSum(NamedTuple):
    """A sum as Paddle would make it."""

    call: Callable[[], Any]
    gradients: Sequence[Gradient]
    group: Any
    sent: int
    """The bytes that this rank sends for it."""
    received: Literal["whole", "shard", ""]
    """What this rank gets of the sum."""


class Sender(Protocol):
    """What the proxies and adapters need of the sharded strategy."""

    channel: GradientChannel
    undo: ExitStack
    failure: Exception | None

    @property
    def weights(self) -> WeightSender: ...
    @property
    def is_left_to_paddle(self) -> Callable[[Any], bool]: ...
    def leave_to_paddle(self, asked: StockSum) -> Any: ...
    def reduce(self, *args: Any, **kwargs: Any) -> Any: ...
    def reduce_soon(self, *args: Any, **kwargs: Any) -> Any: ...
    def reduce_scatter(self, *args: Any, **kwargs: Any) -> Any: ...
    def all_reduce(self, *args: Any, **kwargs: Any) -> None: ...
    def average_over_data_group_later(self, weights: Sequence[Tensor]) -> None: ...


def _noting_failure(method: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps a method's exception, which in a backward hook Paddle turns into one without cause."""

    @functools.wraps(method)
    def noting(self: DistProxy, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except Exception as error:
            self._sync.failure = self._sync.failure or error
            raise

    return noting


class DistProxy:
    """Stands in for `paddle.distributed`. `locate` tells which gradients a tensor holds."""

    def __init__(self, sync: Sender, locate: Locate) -> None:
        self._sync, self._locate = sync, locate
        self._paddle: Any = dist

    def __getattr__(self, name: str) -> Any:
        return getattr(dist, name)

    @_noting_failure
    def reduce(
        self,
        tensor: Tensor,
        dst: int,
        op: Any = ReduceOp.SUM,
        group: Any = None,
        sync_op: bool = True,
    ) -> Any:
        if self._sync.is_left_to_paddle(group):
            call = functools.partial(self._paddle.reduce, tensor, dst, op, group, sync_op)
            is_owner = dst == dist.get_rank()
            sent = 0 if is_owner else nbytes_of(tensor)
            asked = StockSum(call, self._locate(tensor), group, sent, "whole" if is_owner else "")
            return self._sync.leave_to_paddle(asked)
        owned = [(gradient, group.ranks.index(dst)) for gradient in self._locate(tensor)]
        return self._send(owned, group, op, sync_op)

    def _send(self, owned: list[tuple[Gradient, int]], group: Any, op: Any, sync_op: bool) -> Any:
        return self._sync.reduce(owned, group, op, sync_op)

    @_noting_failure
    def reduce_scatter(
        self, shard: Tensor, whole: Tensor, op: Any = ReduceOp.SUM, *, group: Any, sync_op: bool
    ) -> Any:
        if self._sync.is_left_to_paddle(group):
            call = functools.partial(self._paddle.reduce_scatter, shard, whole, op, group, sync_op)
            sent = gather_bytes(nbytes_of(whole), group.nranks)
            return self._sync.leave_to_paddle(
                StockSum(call, self._locate(whole), group, sent, "shard")
            )
        return self._sync.reduce_scatter(self._locate(whole), group, op, sync_op)

    @_noting_failure
    def all_reduce(
        self, tensor: Tensor, op: Any = ReduceOp.SUM, group: Any = None, sync_op: bool = True
    ) -> Any:
        if self._sync.is_left_to_paddle(group):
            return self._stock_all_reduce(tensor, self._locate(tensor), op, group, sync_op)
        self._sync.all_reduce(self._locate(tensor), group, op)
        return Finished()

    def _stock_all_reduce(
        self, tensor: Tensor, gradients: Sequence[Gradient], op: Any, group: Any, sync_op: bool
    ) -> Any:
        call = functools.partial(self._paddle.all_reduce, tensor, op, group, sync_op)
        sent = ring_bytes(nbytes_of(tensor), group.nranks)
        return self._sync.leave_to_paddle(StockSum(call, gradients, group, sent, "whole"))

    @contextmanager
    def everywhere(self) -> Iterator[None]:
        """Puts the proxy's collectives on `paddle.distributed`, for code that spells that out."""
        names = "reduce", "reduce_scatter", "all_reduce"
        self._paddle = SimpleNamespace(**{name: getattr(dist, name) for name in names})
        with ExitStack() as stack:
            for name in names:
                stack.enter_context(swapped(dist, name, getattr(self, name)))
            yield


class _ByModel:
    """Stands in for `paddle.distributed` in a module that serves many models, ours and others."""

    def __init__(self, module: Any) -> None:
        self.hook = SharedHook(lambda: swapped(module, "dist", self))

    def __getattr__(self, name: str) -> Any:
        caller = object_of_caller()
        proxies = (proxy for model, proxy in self.hook.listeners if model is caller)
        return getattr(next(proxies, dist), name)


_dispatcher_in = functools.cache(_ByModel)


def proxy_for_model(module: Any, model: Any, proxy: DistProxy) -> AbstractContextManager[None]:
    """Gives the proxy the calls that this one model's methods make in Paddle's module."""
    return _dispatcher_in(module).hook.listening((model, proxy))


class BatchingProxy(DistProxy):
    """Holds back reduces, so that all owners are served at once and no link stands idle."""

    def __init__(self, sync: Sender, locate: Locate) -> None:
        super().__init__(sync, locate)
        self._held: dict[tuple[Any, Any], list[tuple[Gradient, int]]] = {}

    def _send(self, owned: list[tuple[Gradient, int]], group: Any, op: Any, sync_op: bool) -> None:
        self._held.setdefault((group, op), []).extend(owned)

    def flush(self) -> None:
        for (group, op), owned in self._held.items():
            self._sync.reduce(owned, group, op, True)


class Stage2Proxy(DistProxy):
    """Lets sums finish late, as Paddle reads them only after the pass, unless it offloads them."""

    def __init__(self, sync: Sender, locate: Locate, may_be_late: bool) -> None:
        super().__init__(sync, locate)
        self._may_be_late = may_be_late

    def _send(self, owned: list[tuple[Gradient, int]], group: Any, op: Any, sync_op: bool) -> Any:
        if self._may_be_late:
            return self._sync.reduce_soon(owned, group, op, sync_op)
        return self._sync.reduce(owned, group, op, True)


class Stage3Proxy(DistProxy):
    def __init__(self, sync: Sender, model: Any) -> None:
        super().__init__(sync, lambda tensor: in_storage(model._grad_storages.values(), tensor))
        self._model = model
        self._by_name = {
            weight.tensor.name: weight.tensor for weight in sync.channel.policy.parameters
        }

    @_noting_failure
    def all_reduce(
        self, tensor: Tensor, op: Any = ReduceOp.SUM, group: Any = None, sync_op: bool = True
    ) -> Any:
        names = [
            name
            for name, gradient in self._model._task_flow.full_grad.items()
            if gradient is tensor
        ]
        if not names:  # The small parameters, which every rank updates.
            return super().all_reduce(tensor, op, group)
        # Paddle all-reduces the gradient of a sliced parameter, and then keeps one slice.
        gradients = [Gradient(self._by_name[names[0]], tensor, 0)]
        if self._sync.is_left_to_paddle(group):
            return self._stock_all_reduce(tensor, gradients, op, group, sync_op)
        if group is self._model._group:
            return self._sync.reduce_scatter(gradients, group, op, True, copies=2)
        self._sync.all_reduce(gradients, group, op, own_shard_only=True)
        return Finished()
