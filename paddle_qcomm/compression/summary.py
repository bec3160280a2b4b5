"""Words the line that is logged at the start of a run."""

from __future__ import annotations

from ..codecs import backends
from ..collectives.hierarchy import route_name
from ..comm.groups import describe_ranks
from ..config.names import WITH_A_BUDGET
from .channel import Channel
from .policy import Policy


def describe(channel: Channel, mode: str = "", to_owners: bool = False) -> str:
    """The line for a channel. It calls no other rank, so one may call it alone."""
    policy, config, transport = channel.policy, channel.config, channel.transport
    rules, warmup, chosen = len(config.rules), config.warmup_steps, policy.chosen
    kernels = sorted({codec.backend_for(channel.device_of) for codec in policy.codecs})
    problem = backends.cuda_problem(channel.device_of)
    codecs = {route.codec.name for route in policy.routes.values()}
    is_exact = not policy.is_undecided and codecs <= {"none"}
    route = "exact sum" if is_exact else route_name(transport, config, to_owners)
    codec = [
        f"codec {config.codec}",
        f"({chosen})" if chosen else "",
        f"at {config.bits:g} bits" if config.codec in WITH_A_BUDGET else "",
        f"and {rules} {'rules' if rules > 1 else 'rule'}" if rules else "",
        "with error feedback" if policy.has_feedback else "",
        f"after {warmup} exact steps" if warmup else "",
    ]
    backend = f"back end {transport.backend} with {' and '.join(kernels) or 'no kernels'}"
    facts = [
        " ".join(filter(None, codec)),
        f"route {route} under {mode}" if mode else f"route {route}",
        f"{backend} (no CUDA kernels: {problem})" if problem else backend,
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
        exact += count if route is None or route.codec.name == "none" else 0
        total += count
    return exact / max(total, 1)
