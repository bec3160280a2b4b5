"""Adds our callback to each Trainer that a script builds, for the life of the process.

Nothing is imported before the script imports it, since scripts set Paddle's flags first.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..config import as_text
from ..hooks.imports import after_import
from ..hooks.trainer import Wrapper, wrap_methods
from ..paddle_compat.trainers import has_option
from ..paddle_compat.versions import TESTED

_UNSET: Any = object()


class CallbackInjector:
    def __init__(self, source: str | None, callback_class: Callable[[str], Any]) -> None:
        self._callback_class = callback_class
        self._from_command_line = source
        self._from_script = _UNSET
        self.has_seen_trainer = False

    def install(self) -> None:
        for package in TESTED:
            parser: dict[tuple[str, str], Wrapper] = {
                ("PdArgumentParser", "parse_known_args"): self._parse_known_args,
                ("PdArgumentParser", "parse_dict"): self._parse_dict,
            }
            trainer: dict[tuple[str, str], Wrapper] = {
                ("Trainer", "__init__"): functools.partial(self._build_trainer, package),
            }
            # Not the package above them: it is lazy, and asking it for a class too early is a
            # circular import.
            for name, wrappers in (("argparser", parser), ("trainer", trainer)):
                module = f"{package}.trainer.{name}"
                after_import(module, functools.partial(wrap_methods, module, wrappers))

    def _parse_known_args(
        self, stock: Any, parser: Any, args: Sequence[str] | None = None, namespace: Any = None
    ) -> Any:
        """Notes `--qcomm`, and hides it from a parser without it. JSON files come here too."""
        ours = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        ours.add_argument("--qcomm", default=self._from_script)
        found, others = ours.parse_known_args(args)
        self._from_script = found.qcomm
        return stock(parser, args if has_option(parser, "--qcomm") else others, namespace)

    def _parse_dict(self, stock: Any, parser: Any, args: Any, *rest: Any, **kwargs: Any) -> Any:
        self._from_script = args.get("qcomm", self._from_script)
        if "qcomm" in args and not has_option(parser, "--qcomm"):  # It may refuse unknown keys.
            args = {key: value for key, value in args.items() if key != "qcomm"}
        return stock(parser, args, *rest, **kwargs)

    def _build_trainer(
        self, package: str, stock: Any, trainer: Any, *args: Any, **kwargs: Any
    ) -> None:
        from .callback import add_callback

        self.has_seen_trainer = True
        stock(trainer, *args, **kwargs)
        if not hasattr(trainer, "callback_handler"):  # A Trainer without a model has none.
            return
        if self._from_command_line is not None:
            source = as_text(self._from_command_line)
        elif self._from_script is not _UNSET:
            source = as_text(self._from_script)
        else:
            source = as_text(getattr(trainer.args, "qcomm", None) or True)
        if hasattr(trainer.args, "qcomm"):
            trainer.args.qcomm = source
        add_callback(trainer, source, self._callback_class(package))
