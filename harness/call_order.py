"""Compares the order in which the test device's ranks called their communicators.

NCCL may hang if two ranks issue calls on two communicators in different orders.
"""

from itertools import combinations


def logged_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("order.*"))


def first_conflict(folder, sizes=None):
    """Empty if there is none. A rank may be behind another, as the job may still run.

    `sizes` limits some ranks' logs to their first bytes.
    """
    files = {int(file.suffix[1:]): file for file in sorted(folder.glob("order.*"))}
    logs = {rank: _read(file, (sizes or {}).get(rank)) for rank, file in files.items()}
    for (rank, (joined, calls)), (peer, (peer_joined, peer_calls)) in combinations(logs.items(), 2):
        shared = joined & peer_joined
        orders = ([name for name in one if name in shared] for one in (calls, peer_calls))
        for number, (own, theirs) in enumerate(zip(*orders)):
            if own != theirs:
                return (
                    f"ranks {rank} and {peer} order their calls differently: their shared call "
                    f"{number} is on the communicators {own} and {theirs}"
                )
    return ""


def _read(file, size):
    """The communicators that a rank has joined, and the one of each of its calls."""
    rows = [line.split() for line in file.read_text()[:size].split("\n")[:-1]]
    joined = {name for event, name in rows if event == "join"}
    return joined, [name for event, name in rows if event == "call"]
