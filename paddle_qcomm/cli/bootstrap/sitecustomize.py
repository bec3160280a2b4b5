"""Python runs this at its start in each process under `qcomm run -- COMMAND`.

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
        if find_spec("paddle_qcomm") is None:
            problem = f"{sys.executable} has Paddle but not paddle_qcomm. Install it there too."
            print(f"[qcomm] nothing is compressed: {problem}", file=sys.stderr)
        else:
            from paddle_qcomm.cli.activation import activate_from_environment

            activate_from_environment()
        return find_spec(name)


def _run_the_users_own() -> None:
    """This file hides any other of its name."""
    here, ours = os.path.dirname(__file__), sys.modules.pop("sitecustomize")
    sys.path[:] = [folder for folder in sys.path if folder != here]
    try:
        import sitecustomize  # noqa: F401
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _OnFirstImport())  # type: ignore[arg-type]
    _run_the_users_own()
