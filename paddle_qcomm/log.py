"""The logger `paddle_qcomm`, which writes to standard output unless it is given a handler."""

from __future__ import annotations

import logging
import sys


class _ToStdout(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since scripts redirect it.
        print(f"[qcomm] {record.getMessage()}", file=sys.stdout, flush=True)


def say(message: str) -> None:
    logger = logging.getLogger("paddle_qcomm")
    logger.setLevel(logger.level or logging.INFO)
    if not logger.handlers:
        logger.addHandler(_ToStdout())
        logger.propagate = False
    logger.info(message)
