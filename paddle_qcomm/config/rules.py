"""Applies a config's rules to named tensors."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from .model import Config


def targets_for(config: Config, tensors: Sequence[Sequence[str]]) -> list[str]:
    """The codec's name for each tensor, given all names of each, as a tied weight has several.

    Warns of a rule that decides nothing.
    """
    matching = [
        [
            number
            for number, rule in enumerate(config.rules)
            if any(fnmatchcase(name, rule.match) for name in names)
        ]
        for names in tensors
    ]
    winners = {numbers[0] for numbers in matching if numbers}
    for number, rule in enumerate(config.rules):
        if number in winners:
            continue
        if any(number in numbers for numbers in matching):
            problem = "has no effect, since earlier rules take all that it matches."
        else:
            nearest = _nearest(rule.match, [name for names in tensors for name in names])
            problem = f"matches nothing. It must match a whole name; the nearest are: {nearest}."
        warnings.warn(f"the qcomm rule {rule.match!r} {problem}", stacklevel=3)
    return [config.rules[numbers[0]].codec if numbers else config.codec for numbers in matching]


def _nearest(pattern: str, names: Sequence[str]) -> str:
    # A pattern is usually a part of a name, so it is compared with each run of parts.
    owners: dict[str, str] = {}
    for name in names:
        parts = name.lower().split(".")
        for start in range(len(parts)):
            for stop in range(start + 1, len(parts) + 1):
                owners.setdefault(".".join(parts[start:stop]), name)
    runs = get_close_matches(pattern.lower().replace("*", "").strip("."), owners, n=9, cutoff=0)
    return ", ".join(list(dict.fromkeys(owners[run] for run in runs))[:3])
