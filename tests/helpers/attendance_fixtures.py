"""For tests in which ranks give up on each other, and later tests use the same groups."""

import itertools
import logging

import pytest

from paddle_qcomm.collectives import same_setup
from paddle_qcomm.comm import attendance, roll_call
from paddle_qcomm.comm.transport import Transport

_numbers = itertools.count()


@pytest.fixture
def fresh_attendance(monkeypatch):
    """The job's group is as new: with other keys in the store, and no config known."""
    number = next(_numbers)
    for module in (attendance, same_setup):
        monkeypatch.setattr(module, "name_of", lambda group: f"{number}/{roll_call.name_of(group)}")
    monkeypatch.setattr(Transport.of().agreed, "config_check", None)


@pytest.fixture
def messages():
    """The lines that qcomm logs."""
    lines, handler, logger = [], logging.Handler(), logging.getLogger("paddle_qcomm")
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)
