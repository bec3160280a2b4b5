"""Tells what a call on one of Paddle's process groups sends, and which kind of traffic that is."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import starmap
from numbers import Integral
from types import FrameType
from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.distributed import collective

from . import tensors
from .topology import Topology

_SEND_NOTHING = "_", "rank", "size", "name", "eager_connect"
_OUR_SENDERS = "collectives.", "compression.", "comm.flags", "comm.exact", "sync.diloco.outer"
_KINDS_BY_PLACE = (
    # A part of a module's name, a part of a function's name, and the kind. The first fit counts.
    ("hybrid_parallel_optimizer", "norm", "other"),
    ("paddle.", "clip", "other"),
    ("paddle.", "unscale", "other"),
    ("hybrid_parallel_util", "_apply_collective_grads", "gradients"),
    ("hybrid_parallel_util", "_broadcast_data", "tensor"),
    ("tensor_fusion_helper", "_comm_grads", "gradients"),
    ("tensor_fusion_helper", "sync_params", "weights"),
    ("sharding_optimizer", "reduce_gradients", "gradients"),
    ("sharding_optimizer", "_sharding_sync_parameters", "weights"),
    ("group_sharded_optimizer_stage2", "_broadcast_params", "weights"),
    ("group_sharded_stage", "sync_", "other"),
    ("group_sharded_stage3", "_all_gather", "layers"),
    ("group_sharded_stage", "reduce", "gradients"),
    ("group_sharded_stage", "cleanup", "gradients"),
    ("group_sharded_stage3", "_update_params", "gradients"),
    ("pp_layers", "shared_weight", "pipeline"),
    ("pp_utils.", "", "pipeline"),
    ("segment_parallel", "", "context"),
    ("context_parallel", "", "context"),
    ("ring_flash_attention", "", "context"),
    (".moe.", "", "experts"),
    ("moe_layer", "", "experts"),
    (".mpu.", "", "tensor"),
    ("sequence_parallel", "", "tensor"),
    ("tensor_parallel.", "", "tensor"),
)


class Call(NamedTuple):
    """What one rank's call sends, as an average over the ranks of a ring."""

    route: str
    """`all-reduce`, `all-to-all`, `send` for both ends of a pair, or `shards` for all others."""
    sent: float
    tensor: Tensor | None
    peer: int | None = None


def collective_methods() -> list[str]:
    """The methods of a process group that send or receive."""
    methods = vars(paddle.base.core.ProcessGroup)
    return [name for name in methods if not name.startswith(_SEND_NOTHING)]


def group_of(process_group: Any) -> Any:
    """The group around a process group. None for one that `new_group` has not made."""
    groups = collective._get_group_map().values()
    return next((one for one in groups if one.process_group is process_group), None)


def describe_call(method: str, rank: int, ranks: int, arguments: Sequence[Any]) -> Call:
    """Read a call's arguments. Its largest buffer is the whole that the ranks share."""
    buffers = [one if isinstance(one, (list, tuple)) else [one] for one in arguments]
    buffers = [parts for parts in buffers if parts and isinstance(parts[0], Tensor)]
    if not buffers:
        return Call("shards", 0, None)
    sizes = [sum(map(tensors.nbytes_of, parts)) for parts in buffers]
    tensor, of_others = buffers[0][0], (ranks - 1) / ranks
    if method.startswith(("send", "recv")):
        peer, *more = (int(one) for one in arguments if isinstance(one, Integral))
        nbytes = sizes[0] / more[0] if "partial" in method else sizes[0]
        is_send = method.startswith("send")
        return Call("send", nbytes if is_send else 0, tensor, peer)
    if method.startswith(("all_reduce", "allreduce")):
        return Call("all-reduce", 2 * of_others * sizes[0], tensor)
    if method.startswith(("all_to_all", "alltoall")):
        given = 0 if method.startswith("alltoall") else 1  # Those two take their input first.
        splits = [one for one in arguments[2:4] if isinstance(one, (list, tuple)) and one]
        shares: Any = list(map(tensors.nbytes_of, buffers[given])) if not splits else splits[given]
        if len(shares) == ranks and sum(shares):
            of_others = 1 - shares[rank] / sum(shares)
        return Call("all-to-all", of_others * sizes[given], tensor)
    has_one_root = method.startswith(("scatter", "gather"))
    return Call("shards", of_others * max(sizes) / (ranks if has_one_root else 1), tensor)


def kind_of_caller() -> str:
    """The kind of traffic, by the innermost known function on the stack. Empty if there is none.

    It is `layers` for the weights that stage 3 gathers, and `qcomm` for our own calls.
    """
    return next(filter(None, starmap(kind_in, _callers(sys._getframe(1)))), "")


def kind_by_group(ranks: Sequence[int], route: str) -> str:
    """The kind of a call from code that we do not know."""
    topology = Topology.current()
    for kind, group in {"tensor": topology.tensor_group, "context": topology.sep_group}.items():
        if group is not None and group.ranks == list(ranks):
            return kind
    return "experts" if route == "all-to-all" else "other"


def _callers(frame: FrameType | None) -> Iterator[tuple[str, str]]:
    """Each one's module and function. A file's path would have the user's folders in it."""
    while frame is not None:
        yield frame.f_globals.get("__name__", ""), frame.f_code.co_name
        frame = frame.f_back


@lru_cache(maxsize=4096)
def kind_in(module: str, function: str) -> str:
    if module.startswith(tuple(f"paddle_qcomm.{part}" for part in _OUR_SENDERS)):
        return "qcomm"
    fits = (kind for place, part, kind in _KINDS_BY_PLACE if place in module and part in function)
    return next(fits, "")
