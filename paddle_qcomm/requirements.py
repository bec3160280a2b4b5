"""Messages for the packages that the base install leaves to the user."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec


def require_paddle() -> None:
    if find_spec("paddle") is None:
        raise ModuleNotFoundError(
            "paddle_qcomm needs Paddle, and does not choose a build for you. Install one: "
            "`pip install paddlepaddle` (our extra `cpu`), `pip install paddlepaddle-gpu` "
            "(our extra `gpu`), or a GPU or XPU build from https://www.paddlepaddle.org.cn/install",
            name="paddle",
        )


@contextmanager
def importing_extra(extra: str) -> Iterator[None]:
    """Explain a failed import of the package that `extra` installs."""
    require_paddle()
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"{extra} could not be imported ({error}). Our extra installs it with the versions "
            f'that it needs: run `pip install ".[{extra}]"` in a clone of paddle_qcomm.'
        ) from error
