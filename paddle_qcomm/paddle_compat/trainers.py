"""What qcomm reads of a Trainer and its arguments, and where the trainer packages differ."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from .versions import paddle_module

TRAINER_STATES = "trainer_state.json", "trainer_state.bin"
"""The state's file in PaddleNLP, and in PaddleFormers, which still prefers to read the first."""
SAVED_SIGNALS = "save_signal_TMP_", "saved_signal_"
"""The last file that a rank writes, less its number. The first may be renamed to the second."""
_FLEX_FOLDERS = "model_state", "optimizer_state", "master_weight", "ema_state"
_OF_ONE_RANK = re.compile(r"(\d+)_\d+\.distcp|saved_signal_(\d+)")


def trainer_state_in(folder: Path) -> Path | None:
    """The file of a checkpoint from which the Trainer reads its step."""
    return next((folder / name for name in TRAINER_STATES if (folder / name).exists()), None)


def step_in(trainer_state: Path) -> int:
    """The step in a state's file, read as the Trainer would."""
    if trainer_state.suffix == ".json":
        return json.loads(trainer_state.read_bytes())["global_step"]
    try:
        return paddle_module("paddle").load(str(trainer_state)).global_step
    except Exception as error:  # It is a pickle, and a damaged one can raise anything.
        raise ValueError(f"{trainer_state.name} cannot be read: {error!r}") from error


def writer_of(file: Path) -> int | None:
    """The rank that writes a file of a checkpoint, if the file's name tells it."""
    found = _OF_ONE_RANK.fullmatch(file.name)
    return int(found[1] or found[2]) if found else None


def files_that_spoil_a_save(folder: Path) -> list[Path]:
    """What an earlier save has left in a folder, and a new one would not overwrite.

    A flex checkpoint keeps the metadata that it finds, whole or not, and writes none while the
    lock of a killed rank is there.
    """
    patterns = [*TRAINER_STATES, *(f"{name}/*" for name in _FLEX_FOLDERS)]
    patterns += [f"{signal}*" for signal in SAVED_SIGNALS]
    return [file for pattern in patterns for file in folder.glob(pattern) if file.is_file()]


def loads_unified_checkpoints(args: Any) -> bool:
    """Whether the Trainer takes unified checkpoints, which it sends between hosts as needed."""
    if hasattr(args, "load_checkpoint_format"):  # In PaddleFormers, it overrules the old flag.
        return args.load_checkpoint_format == "unified_checkpoint"
    return bool(getattr(args, "unified_checkpoint", False))


def loads_from_its_own_disk(args: Any) -> bool:
    """Whether this rank reads weights and optimizer state, and is not sent the first replica's."""
    return (
        args.data_parallel_rank <= 0
        or getattr(args, "use_expert_parallel", False)
        or getattr(args, "load_checkpoint_format", None) == "flex_checkpoint"
        or args.should_load_sharding_stage1_model
    )


def callbacks_that_save(trainer: Any) -> list[Any]:
    """PaddleFormers' callbacks that write to a checkpoint in `on_step_end`, before the Trainer."""
    names = {"NonZCCEMACallback", "ZeroCostCheckpointCallback"}
    return [
        callback
        for callback in trainer.callback_handler.callbacks
        if names & {kind.__name__ for kind in type(callback).__mro__}
    ]


def saves_at_zero_cost(args: Any) -> bool:
    """Whether a callback hands each save to PaddleFormers' workers, and the Trainer saves none."""
    return bool(getattr(args, "enable_zero_cost_checkpoint", False))


def is_zero_cost_step(args: Any, step: int) -> bool:
    """Whether those workers write to `output_dir`, if they are asked to save at this step."""
    return args.save_steps > 0 and step % args.save_steps == 0


def resumes_through_pdc(args: Any) -> bool:
    """Whether the job is on PDC, where the Trainer fetches checkpoints and marks whole ones."""
    is_flagged = os.environ.get("FLAG_LLM_PDC", "").lower() in ("1", "t", "true", "y", "yes", "on")
    return is_flagged or bool(getattr(args, "pdc_download_ckpt", False))


def is_trainer_class(kind: type) -> bool:
    return "_wrap_model" in vars(kind)


def has_option(parser: Any, option: str) -> bool:
    """Whether a Trainer's argument parser knows the option."""
    return option in parser._option_string_actions
