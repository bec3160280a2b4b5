"""Each rank's error feedback, as a file in the Trainer's checkpoint."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import Any

from ..collectives.flags import by_rank, gather_json
from ..collectives.transport import Transport
from ..exchange.state import pack, unpack
from ..sync.compressor import Compressor


def save_state(compressor: Compressor, trainer: Any) -> None:
    path = _folder_for_step(trainer) / _file_name(trainer.args)
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".unfinished")
    with unfinished.open("wb") as file:
        file.write(pack(compressor.state_dict(), codec="none"))
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


def load_state(compressor: Compressor, trainer: Any, checkpoint: str, transport: Transport) -> None:
    """Raises on every rank if any rank's file is damaged."""
    path = Path(checkpoint)
    # A host that was given no checkpoint may still hold the file that it wrote itself.
    path = (_folder_for_step(trainer) if path.name == "local_tempdir" else path) / _file_name(
        trainer.args
    )
    problem = ""
    try:
        compressor.set_state_dict(unpack(path.read_bytes(), "numpy"))
    except FileNotFoundError:
        warnings.warn(
            f"qcomm's error feedback starts from zero, as there is no {path}", stacklevel=2
        )
    except (OSError, ValueError) as error:
        problem = f"{path}: {error}"
    if any(problems := gather_json(problem, transport)):
        raise ValueError(
            f"qcomm cannot resume. {by_rank(problems, transport.group.ranks)}. "
            "Without that file, its rank's error feedback starts from zero."
        )


def _folder_for_step(trainer: Any) -> Path:
    return Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")


def _file_name(args: Any) -> str:
    return f"qcomm_rank{args.process_index}_of_{args.world_size}.safetensors"
