"""Adds our callback to each Trainer that a script builds, for the life of the process.

Nothing is imported before the script imports it, since scripts set Paddle's flags first.
"""

from __future__ import annotations

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

from ..paddle_compat.versions import TESTED

_UNSET: Any = object()


class Injection:
    def __init__(self, source: str | None, callback_class: Callable[[str], Any]) -> None:
        self._callback_class = callback_class
        self._from_command_line = source
        self._from_script = _UNSET
        self.has_seen_trainer = False

    def install(self) -> None:
        for package in TESTED:
            patch = functools.partial(self._patch, package)
            sys.meta_path.insert(0, _AfterImport(f"{package}.trainer", patch))

    def _patch(self, package: str, module: Any) -> None:
        parser, trainer = module.PdArgumentParser, module.Trainer
        wrappers: list[tuple[type, str, Callable[..., Any]]] = [
            (parser, "parse_known_args", self._parse_known_args),
            (parser, "parse_dict", self._parse_dict),
            (trainer, "__init__", functools.partial(self._build_trainer, package)),
        ]
        for owner, name, wrapper in wrappers:
            setattr(owner, name, _around(getattr(owner, name), wrapper))

    def _parse_known_args(
        self, stock: Any, parser: Any, args: Sequence[str] | None = None, namespace: Any = None
    ) -> Any:
        """JSON argument files come through here too, as words."""
        ours = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        ours.add_argument("--qcomm", default=self._from_script)
        found, others = ours.parse_known_args(args)
        self._from_script = found.qcomm
        knows_it = "--qcomm" in parser._option_string_actions
        return stock(parser, args if knows_it else others, namespace)

    def _parse_dict(self, stock: Any, parser: Any, args: Any) -> Any:
        self._from_script = args.get("qcomm", self._from_script)
        return stock(parser, args)

    def _build_trainer(
        self, package: str, stock: Any, trainer: Any, *args: Any, **kwargs: Any
    ) -> None:
        from .arguments import as_text
        from .mixin import add_callback

        stock(trainer, *args, **kwargs)
        if not hasattr(trainer, "callback_handler"):  # A Trainer without a model has none.
            return
        self.has_seen_trainer = True
        if self._from_command_line is not None:
            source = as_text(self._from_command_line)
        elif self._from_script is not _UNSET:
            source = as_text(self._from_script)
        else:
            source = as_text(getattr(trainer.args, "qcomm", None) or True)
        if hasattr(trainer.args, "qcomm"):
            trainer.args.qcomm = source
        add_callback(trainer, source, self._callback_class(package))


def _around(stock: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(stock)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs))


class _AfterImport:
    """An import finder that calls back once, when the module has run."""

    def __init__(self, name: str, callback: Callable[[Any], None]) -> None:
        self._name, self._callback = name, callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name:
            return None
        sys.meta_path.remove(self)
        spec: Any = find_spec(name)
        if spec is not None:
            run = spec.loader.exec_module

            def run_and_call_back(module: Any) -> None:
                run(module)
                self._callback(sys.modules[name])  # A lazy module puts another in its place.

            spec.loader.exec_module = run_and_call_back
        return spec
