"""The start-up checks: all ranks have the same package, config, parameters and state."""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import zip_longest

from paddle import Tensor, nn

from ..collectives.plans.bucket_size import chosen_bucket_mb
from ..comm.all_ranks import AllRanks, differing
from ..comm.attendance import check_in
from ..comm.flags import by_rank, checksum_of, gather_json
from ..comm.transport import Transport
from ..compression.parameters import Parameter
from ..compression.policy import Policy
from ..config import Config, ConfigLike, to_config
from ..paddle_compat import tensors
from ..paddle_compat.layers import expert_lists, shared_state
from ..paddle_compat.topology import Topology
from ..version import __version__
from .topology import refuse_with_diloco

_SAMPLE = 1024


def agree_on_job(model: nn.Layer, source: ConfigLike, topology: Topology) -> Config:
    """Compare all ranks' configs, and the parameters of those with the same part of the model."""
    if topology.splits_model or topology.sep > 1:
        agree_on_setup(nn.Layer(), source, Transport.of(), topology)
        if topology.sharding > 1:
            agree_on_setup(model, source, Transport(topology.sharding_group), topology)
    return agree_on_setup(model, source, Transport.of(topology.replica_group), topology)


def agree_on_setup(
    model: nn.Layer, source: ConfigLike, transport: Transport | None, topology: Topology
) -> Config:
    if transport is None:
        return to_config(source)
    check_in(transport)
    everyone = AllRanks(transport)
    with everyone.doing("load its config"):
        config = to_config(source)
        facts = _facts(model, config, transport)
    if len(set(everyone.gather(_digest(facts)))) > 1:
        rows = zip_longest(*everyone.gather(facts), fillvalue="no further parameter")
        first = next(row for row in rows if len(set(row)) > 1)
        raise ValueError(differing("setup", first, transport.group.ranks))
    if config.diloco:
        refuse_with_diloco(topology)
    return config


def agree_on_activations(config: Config, world: Transport) -> None:
    check_in(world)
    AllRanks(world).require_same("`activations`", describe_activations(config))


def describe_activations(config: Config) -> str:
    """What all ranks must have in common, also those that share no gradients."""
    settings, steps = config.activation_settings, config.warmup_steps
    return (
        f"{settings} after {steps} warmup_steps" if settings and steps else str(settings or "none")
    )


def agree_on_state(policy: Policy, transport: Transport) -> None:
    """Compare the ranks' states and weights. Only at the first sync is all sure to be loaded."""
    position = f"{max(0, policy.config.warmup_steps - policy.step)} steps of warm-up left"
    if policy.tuner:
        position += f", auto has chosen {policy.tuner.chosen or 'nothing'}"
    remedy = "Call set_state_dict() on every rank, with states of the same step, or on none."
    AllRanks(transport).require_same("state", position, remedy)
    if difference := first_difference(policy.parameters, transport):
        warnings.warn(
            f"ranks start from different weights, which averaged gradients never mend. {difference}"
            ". Load the weights on every rank, or before GradSync copies the first rank's.",
            stacklevel=4,
        )


def first_difference(parameters: Sequence[Parameter], transport: Transport) -> str:
    """Names the first weight that differs between the ranks, if any does."""
    weights = [weight for weight in parameters if not _is_statistic(weight)]
    with tensors.plain_ops():
        checksums = [_checksum(weight.tensor) for weight in weights]
    if len(set(gather_json(_digest(checksums), transport))) == 1:
        return ""
    rows = zip(weights, zip(*gather_json(checksums, transport)))
    name, row = next((weight.name, row) for weight, row in rows if len(set(row)) > 1)
    told = by_rank([f"{checksum:08x}" for checksum in row], transport.group.ranks)
    return f"{name} has these checksums: {told}"


def _is_statistic(parameter: Parameter) -> bool:
    """Whether a forward pass updates it from the rank's own batch, as BatchNorm's `_mean` is.

    Paddle's layers keep such values as frozen parameters with private names.
    """
    return not parameter.is_trainable and parameter.name.rpartition(".")[2].startswith("_")


def _checksum(weight: Tensor) -> int:
    """A checksum of the first values. A copy of a whole model to the host would take long."""
    if not tensors.has_memory(weight):
        return 0
    flat = tensors.dense(weight.detach()).reshape([-1])
    return checksum_of([tensors.copy_of(tensors.narrow(flat, 0, min(_SAMPLE, flat.shape[0])))])


def _digest(values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def _facts(model: nn.Layer, config: Config, transport: Transport) -> list[str]:
    facts = [f"paddle_qcomm {__version__}"]
    settings = config.model_dump() | {"bucket_mb": chosen_bucket_mb(config, transport) or "not set"}
    facts += [f"{key} = {value}" for key, value in settings.items()]
    experts = expert_lists(model)
    for name, tensor in shared_state(model).items():
        dtype = str(tensor.dtype).removeprefix("paddle.")
        frozen = ", frozen" if tensor.stop_gradient else ""
        common_name = _without_expert_number(name, experts)
        rule = _rule_for(name, config) if common_name != name else ""
        facts.append(f"{common_name} ({dtype}, {list(tensor.shape)}{frozen}{rule})")
    return facts


def _without_expert_number(name: str, experts: Sequence[str]) -> str:
    """The name as all ranks have it, such as `mlp.experts.*.up_proj.lora_A`.

    LoRA does not mark an expert's adapters as the expert's own. Stock Paddle therefore syncs them
    with what other ranks have at the same position, under whatever name.
    """
    for prefix in experts:
        if name.startswith(f"{prefix}."):
            _, _, rest = name.removeprefix(f"{prefix}.").partition(".")
            return f"{prefix}.*.{rest}"
    return name


def _rule_for(name: str, config: Config) -> str:
    """The fact of an expert's rule. One that names its number would differ between the ranks."""
    rule = next((rule for rule in config.rules if fnmatchcase(name, rule.match)), None)
    return f", codec {rule.codec} by a rule" if rule else ""
