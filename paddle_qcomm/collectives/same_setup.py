"""Makes sure that the ranks of a collective encode and decode alike: by config and by kernels."""

from __future__ import annotations

import json
import os
import time
import warnings
import zlib
from contextlib import suppress

from paddle import Tensor

from ..codecs import backends
from ..config import Config
from ..paddle_compat.process_groups import job_store
from ..version import __version__
from .bucket_size import chosen_bucket_mb
from .flags import by_rank, gather_json, largest
from .transport import Transport

_SECONDS_UNTIL_A_WARNING = 10.0
_GLOO_SECONDS = 30.0


def agree_on_kernels(device_of: Tensor, transport: Transport) -> None:
    """Kernels and Paddle ops decode a payload to slightly different values: ranks would drift."""
    if transport.blocks or transport.agreed.has_same_kernels:
        return
    problem = backends.cuda_problem(device_of)
    names, details = zip(*gather_json([backends.name_for(device_of), problem], transport))
    if len(set(names)) > 1:
        told = [f"{name} ({detail})" if detail else name for name, detail in zip(names, details)]
        raise RuntimeError(
            f"qcomm needs the same kernels on all ranks. {by_rank(told, transport.group.ranks)}. "
            "QCOMM_CUDA_KERNELS=0 on all of them would use Paddle ops."
        )
    transport.agreed.has_same_kernels = True


def compare_if_new(config: Config, transport: Transport) -> None:
    """Before each call whose config matters. A config that the group knows costs no call."""
    agreed = transport.agreed
    agreed.calls += 1
    if _settings(config, transport) in agreed.configs:
        return
    if agreed.configs and (problem := _await_peers(config, agreed.calls, transport)):
        raise ValueError(problem)
    compare(config, transport)


def compare(config: Config, transport: Transport) -> None:
    """All ranks of the group must call it. If they differ, all raise."""
    facts = [f"paddle_qcomm {__version__}", *_settings(config, transport)]
    digest = zlib.crc32(json.dumps(facts).encode()) >> 1
    most, minus_least = largest([digest, -digest], transport)
    if most != -minus_least:
        rows = [row for row in zip(*gather_json(facts, transport)) if len(set(row)) > 1]
        told = by_rank([", ".join(own) for own in zip(*rows)], transport.group.ranks)
        raise ValueError(f"qcomm needs the same config on all ranks. {told}")
    transport.agreed.configs.add(_settings(config, transport))


def _await_peers(config: Config, call: int, transport: Transport) -> str:
    """A peer that passes a known config starts to send at once, and never joins a comparison.

    Our call would meet its payload, and hang. So ranks first meet in the job's store. Returns
    who never came, or nothing.
    """
    store, ranks = job_store(), transport.group.ranks
    key, own = f"qcomm/config/{transport.group.id}/{ranks[0]}/{call}", ranks[transport.rank]
    limit, start, has_warned = _seconds_to_wait(transport), time.monotonic(), False

    def absence() -> str:
        new = f"a new one ({', '.join(_settings(config, transport))})"
        old = "an earlier one, or is late"
        told = [new if rank == own else old * (not store.add(f"{key}/{rank}", 0)) for rank in ranks]
        return f"qcomm needs the same config on all ranks. {by_rank(told, ranks)}"

    # The store ends with rank 0, which a subgroup may outlive. `compare` runs all the same.
    with suppress(RuntimeError, OSError, ValueError):
        store.add(f"{key}/{own}", 1)
        store.add(key, 1)
        while store.add(key, 0) < transport.size:
            waited = time.monotonic() - start
            if waited > limit:
                return absence()
            if waited > _SECONDS_UNTIL_A_WARNING and not has_warned:
                has_warned = True
                warnings.warn(f"{absence()}. Rank {own} waits up to {limit:g} s.", stacklevel=5)
            time.sleep(min(0.1, 0.001 + waited / 10))
    return ""


def _seconds_to_wait(transport: Transport) -> float:
    """As long as the CCL would, so that a late rank fails no sooner than in the call itself."""
    if transport.blocks:
        return _GLOO_SECONDS
    return int(os.environ.get("PADDLE_PG_TIMEOUT", 30 * 60 * 1000)) / 1000


def _settings(config: Config, transport: Transport) -> tuple[str, ...]:
    bucket_mb = chosen_bucket_mb(config, transport) or "not set"
    return (
        f"codec = {config.codec}",
        f"bits = {config.bits}",
        f"bucket_mb = {bucket_mb}",
        f"hierarchy = {config.hierarchy}",
    )
