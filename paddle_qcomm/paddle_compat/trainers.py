"""What qcomm reads of a Trainer and its arguments, and where the trainer packages differ."""

from __future__ import annotations

import os
from typing import Any


def loads_unified_checkpoints(args: Any) -> bool:
    """Those are sent between hosts as needed."""
    named = getattr(args, "load_checkpoint_format", None) == "unified_checkpoint"
    return named or bool(getattr(args, "unified_checkpoint", False))


def resumes_through_pdc(args: Any) -> bool:
    """On that platform the Trainer fetches checkpoints, and has its own marks for whole ones."""
    is_flagged = os.environ.get("FLAG_LLM_PDC", "").lower() in ("1", "t", "true", "y", "yes", "on")
    return is_flagged or bool(getattr(args, "pdc_download_ckpt", False))


def saves_in_background(args: Any) -> bool:
    flags = [
        getattr(args, name, False) for name in ("use_async_save", "enable_zero_cost_checkpoint")
    ]
    return any(flags) or "async_save" in (getattr(args, "unified_checkpoint_config", None) or "")


def is_trainer_class(kind: type) -> bool:
    return "_wrap_model" in vars(kind)


def has_option(parser: Any, option: str) -> bool:
    """Of a Trainer's argument parser."""
    return option in parser._option_string_actions
