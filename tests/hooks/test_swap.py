"""Patches of one name, which open and close in any order."""

from itertools import permutations

import pytest

from paddle_qcomm.hooks.swap import swapped, wrapped


class Base:
    def path(self):
        return []


class Child(Base):
    pass


def adding(number):
    return lambda stock, *args: [*stock(*args), number]


@pytest.mark.parametrize("order", list(permutations(range(3))))
@pytest.mark.parametrize("owner", [Base, Child, Child()], ids=["own", "inherited", "instance"])
def test_wrappers_close_in_any_order(owner, order):
    before, caller = dict(vars(owner)), owner if isinstance(owner, Base) else Child()
    blocks = {number: wrapped(owner, "path", adding(number)) for number in range(3)}
    for block in blocks.values():
        block.__enter__()
    for number in order:
        assert caller.path() == list(blocks)
        blocks.pop(number).__exit__(None, None, None)
    assert caller.path() == [] and dict(vars(owner)) == before


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_of_the_open_values_the_latest_counts(order):
    owner = Child()
    owner.value = "stock"
    blocks = {number: swapped(owner, "value", f"value {number}") for number in range(3)}
    for block in blocks.values():
        block.__enter__()
    for number in order:
        assert owner.value == f"value {max(blocks)}"
        blocks.pop(number).__exit__(None, None, None)
    assert owner.value == "stock"


def test_a_wrapper_of_other_code_outlives_ours():
    owner = Child()
    with wrapped(owner, "path", adding("ours")):
        ours = owner.path
        owner.path = lambda: [*ours(), "theirs"]
        assert owner.path() == ["ours", "theirs"]
    assert owner.path() == ["theirs"]
