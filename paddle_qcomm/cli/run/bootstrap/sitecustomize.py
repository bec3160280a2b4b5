"""Python runs this at its start in each process under `qcomm run`.

It imports nothing of ours until the process imports Paddle or a trainer.
"""

import os
import sys


class _OnFirstImport:
    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in ("paddle", "paddlenlp", "paddleformers"):
            return None
        from importlib.util import find_spec

        sys.meta_path.remove(self)  # type: ignore[arg-type]
        if find_spec("paddle_qcomm") is not None:
            from paddle_qcomm.cli.run.turn_on import turn_on_from_environment

            turn_on_from_environment()
        elif find_spec(name) is not None:
            _note_that_we_are_missing()
        return find_spec(name)


def _note_that_we_are_missing() -> None:
    """Leaves a note as `notes.py` does, which this Python cannot import."""
    import json
    from contextlib import suppress

    why_not = f"ran {sys.executable}, which has Paddle but not paddle_qcomm. Install it there too"
    note = {"rank": os.environ.get("PADDLE_TRAINER_ID"), "why_not": why_not, "is_reached": False}
    with suppress(OSError, KeyError, ValueError):  # A note must never fail a job.
        folder = json.loads(os.environ["QCOMM_RUN"])["notes"]
        with open(os.path.join(folder, f"{os.getpid()}.json"), "w") as file:
            json.dump(note, file)
    print(f"[qcomm] nothing is compressed: the command {why_not}.", file=sys.stderr)


def install() -> None:
    """Waits for Paddle's import, and takes this folder off the path."""
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if os.path.normpath(folder) != here]
    if os.environ.get("QCOMM_RUN"):
        sys.meta_path.insert(0, _OnFirstImport())  # type: ignore[arg-type]


def _run_the_users_own() -> None:
    """Imports the sitecustomize that this file hides, if there is one."""
    ours = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # noqa: F401
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    install()
    _run_the_users_own()
