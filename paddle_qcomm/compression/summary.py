"""Words the line that is logged at the start of a run."""

from __future__ import annotations

from ..codecs import backends
from ..collectives.hierarchy import route_name
from ..comm.groups import describe_ranks
from ..config.names import WITH_A_BUDGET
from .channel import Channel
from .policy import Policy


def describe(channel: Channel, mode: str = "", to_owners: bool = False) -> str:
    """It calls no other rank, so one may call it alone."""
    policy, config, transport = channel.policy, channel.config, channel.transport
    rules, warmup, chosen = len(config.rules), config.warmup_steps, policy.chosen
    kernels = sorted({codec.backend_for(channel.device_of) for codec in policy.codecs})
    problem = backends.cuda_problem(channel.device_of)
    codecs = {route.codec.name for route in policy.routes.values()}
    is_exact = not policy.is_undecided and codecs <= {"none"}
    facts = [
        f"codec {config.codec}"
        + f" ({chosen})" * bool(chosen)
        + f" at {config.bits:g} bits" * (config.codec in WITH_A_BUDGET)
        + f" and {rules} rule{'s' * (rules > 1)}" * (rules > 0)
        + " with error feedback" * policy.has_feedback
        + f" after {warmup} exact steps" * (warmup > 0),
        f"route {'exact sum' if is_exact else route_name(transport, config, to_owners)}"
        + f" under {mode}" * bool(mode),
        f"back end {transport.backend} with {' and '.join(kernels) or 'no kernels'}"
        + f" (no CUDA kernels: {problem})" * bool(problem),
        describe_ranks(transport),
    ]
    if not (is_exact or policy.is_undecided) and (share := _exact_share(policy)) >= 0.01:
        facts.append(f"{share:.0%} of the values exact")
    return ", ".join(facts)


def _exact_share(policy: Policy) -> float:
    exact = total = 0
    for parameter in policy.parameters:
        route = policy.routes.get(parameter.name)
        count = 0 if parameter.tensor.stop_gradient else parameter.count
        exact += count * (route is None or route.codec.name == "none")
        total += count
    return exact / max(total, 1)
