"""The start-up check: all ranks have the same package, config and parameters, or all raise."""

from __future__ import annotations

import hashlib
import json
from itertools import zip_longest

from paddle import nn

from .._version import __version__
from ..collectives.flags import by_rank, gather_json
from ..collectives.transport import Transport
from ..config import Config, ConfigLike, to_config
from .gradients import shared_state
from .topology import data_group, hybrid_groups, is_sharded, model_is_split, refuse_beside_diloco


def agree_on_job(model: nn.Layer, source: ConfigLike) -> Config:
    """All ranks on the config, and those with the same part of the model on its parameters."""
    if model_is_split():
        agree_on_setup(nn.Layer(), source, Transport.of())
        if is_sharded():
            agree_on_setup(model, source, Transport(hybrid_groups().get_sharding_parallel_group()))
    return agree_on_setup(model, source, Transport.of(data_group()))


def agree_on_setup(model: nn.Layer, source: ConfigLike, transport: Transport | None) -> Config:
    if transport is None:
        return to_config(source)
    problem, facts = "", []
    try:
        config = to_config(source)
        facts = _facts(model, config)
    except ValueError as error:
        problem = str(error)
    digest = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
    problems, digests = zip(*gather_json([problem, digest], transport))
    ranks = transport.group.ranks
    if any(problems):
        raise ValueError(f"qcomm cannot load its config. {by_rank(problems, ranks)}")
    if len(set(digests)) > 1:
        rows = zip_longest(*gather_json(facts, transport), fillvalue="no further parameter")
        first = next(row for row in rows if len(set(row)) > 1)
        raise ValueError(f"qcomm needs the same setup on all ranks. {by_rank(first, ranks)}")
    if config.diloco:
        refuse_beside_diloco()
    return config


def _facts(model: nn.Layer, config: Config) -> list[str]:
    facts = [f"paddle_qcomm {__version__}"]
    facts += [f"{key} = {value}" for key, value in config.model_dump().items()]
    for name, tensor in shared_state(model).items():
        dtype = str(tensor.dtype).removeprefix("paddle.")
        frozen = ", frozen" if tensor.stop_gradient else ""
        facts.append(f"{name} ({dtype}, {list(tensor.shape)}{frozen})")
    return facts
