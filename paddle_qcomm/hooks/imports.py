"""Acts on a module once the script has imported it, since scripts set Paddle's flags first."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from .swap import wrap_for_good


def after_import(module: str, action: Callable[[], None]) -> None:
    if module in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(module, action))


class _Finder:
    def __init__(self, module: str, action: Callable[[], None]) -> None:
        self._module, self._action = module, action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._module:
            return None
        # It stays until the module has run, since a library may only ask whether that exists.
        position = sys.meta_path.index(self)
        del sys.meta_path[position]
        try:
            spec: Any = find_spec(name)
        finally:
            sys.meta_path.insert(position, self)
        if spec is not None and spec.loader is not None:
            wrap_for_good(spec.loader, "exec_module", self._run_and_act)
        return spec

    def _run_and_act(self, run: Callable[[Any], None], module: Any) -> None:
        run(module)
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            self._action()
