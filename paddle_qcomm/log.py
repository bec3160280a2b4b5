"""The logger `paddle_qcomm`, which prints its messages unless it is given a handler."""

from __future__ import annotations

import logging
import sys


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since scripts redirect them.
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        print(f"[qcomm] {record.getMessage()}", file=stream, flush=True)


def say(message: str, level: int = logging.INFO) -> None:
    logger = logging.getLogger("paddle_qcomm")
    logger.setLevel(logger.level or logging.INFO)
    if not logger.handlers:
        logger.addHandler(_Printer())
        logger.propagate = False
    logger.log(level, message)
