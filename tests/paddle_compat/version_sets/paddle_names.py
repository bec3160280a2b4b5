"""Finds what a source file asks of Paddle, and what the installed build lacks of that.

A name that starts at an import is followed through Paddle's modules. A variable counts as a stream,
an event, a place or a process group if its name ends in that word.
"""

import ast
import inspect
import re
from importlib import import_module
from keyword import iskeyword

import paddle

# What a name holds or a call returns, by its last words.
_KINDS = {
    "stream_base": "paddle.base.core.CUDAStream",
    "stream": "paddle.device.Stream",
    "event": "paddle.device.Event",
    "place": "paddle.base.core.Place",
    "process_group": "paddle.base.core.ProcessGroupNCCL",
}
_ABOUT_A_DEVICE = re.compile(r"gpu|cuda|nccl|xpu|stream|event|elapsed", re.IGNORECASE)
_UNKNOWN = object()


def own_names(sources):
    """All that the sources define or assign themselves."""
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    defined = {node.name for node in nodes if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    return defined | {getattr(node, "attr", getattr(node, "id", "")) for node in stored}


class Uses:
    """`found` has each use that this build serves, and `problems` what is wrong with the others."""

    def __init__(self, source, own=()):
        self.found, self.problems, self._own = set(), {}, own
        nodes, self._imports = list(ast.walk(ast.parse(source))), {}
        for node in nodes:
            self._note_import(node)
        for node in nodes:
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                self._value_of(node)
            elif isinstance(node, ast.Call):
                self._check_call(node)
            elif isinstance(node, ast.Constant) and re.fullmatch(r"FLAGS_\w+", str(node.value)):
                self._note(node.value, node.value in paddle.base.core.globals())

    def _note(self, use, is_served, problem="is missing"):
        if is_served:
            self.found.add(use)
        else:
            self.problems[use] = problem

    def _note_import(self, node):
        for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
            path = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
            if path == "threading":  # Its events are no device's.
                self._imports[path] = path, _UNKNOWN
            if path.split(".")[0] == "paddle" and not getattr(node, "level", 0):
                self._note(path, (value := _imported(path)) is not _UNKNOWN)
                is_dotted = not alias.asname and "." in alias.name
                name = "paddle" if is_dotted else alias.asname or alias.name
                self._imports[name] = (name, paddle) if is_dotted else (path, value)

    def _value_of(self, node):
        """The name and the object of Paddle's that a node stands for. An instance has its class."""
        if isinstance(node, ast.Name):
            return self._imports.get(node.id) or _kind_of(node.id)
        if isinstance(node, ast.Call):
            name, called = self._value_of(node.func)
            is_made = inspect.isclass(called)
            return (name, called) if is_made else _kind_of(getattr(node.func, "attr", ""))
        if not isinstance(node, ast.Attribute):
            return "", _UNKNOWN
        owner_name, owner = self._value_of(node.value)
        if owner is _UNKNOWN:
            is_foreign = node.attr not in self._own and _kind_of(node.attr)[1] is _UNKNOWN
            if not owner_name and is_foreign and _ABOUT_A_DEVICE.search(node.attr):
                self._note(ast.unparse(node), False, "belongs to something of an unknown kind")
            return (owner_name, _UNKNOWN) if owner_name else _kind_of(node.attr)
        if inspect.isclass(owner) and node.attr in _set_by_init(owner):
            return _kind_of(node.attr)
        name, value = f"{owner_name}.{node.attr}", getattr(owner, node.attr, _UNKNOWN)
        self._note(name, value is not _UNKNOWN)
        return ("", _UNKNOWN) if inspect.isdatadescriptor(value) else (name, value)

    def _check_call(self, call):
        if getattr(call.func, "id", "") == "getattr" and len(call.args) == 2:
            owner_name, owner = self._value_of(call.args[0])
            if owner_name in _KINDS.values() and not isinstance(call.args[1], ast.Constant):
                self._note(ast.unparse(call), False, "has a computed name")
            elif owner is not _UNKNOWN and isinstance(call.args[1], ast.Constant):
                self._value_of(ast.Attribute(call.args[0], call.args[1].value))
        name, called = self._value_of(call.func)
        is_on_an_instance = name.rpartition(".")[0] in _KINDS.values()
        if called is _UNKNOWN or (name in _KINDS.values() and not self._is_imported(call.func)):
            return
        keywords = [keyword.arg for keyword in call.keywords if keyword.arg]
        is_whole = len(keywords) == len(call.keywords)
        is_whole &= not any(isinstance(argument, ast.Starred) for argument in call.args)
        count = len(call.args) + is_on_an_instance if is_whole else None
        if not accepts(called, count, keywords):
            self._note(ast.unparse(call), False, f"does not fit the signature of {name}")

    def _is_imported(self, node):
        while isinstance(node, ast.Attribute):
            node = node.value
        return getattr(node, "id", "") in self._imports


def accepts(function, count, keywords=()):
    """Whether it takes that many positional arguments, or any number if None, and the keywords."""
    signatures = _signatures_of(function)
    for signature in signatures:
        bind = signature.bind_partial if count is None else signature.bind
        try:
            bind(*[None] * (count or 0), **dict.fromkeys(keywords))
        except TypeError:
            continue
        return True
    return not signatures


def _signatures_of(function):
    """pybind11 gives them only in the docstring, with one for each overload."""
    if function is paddle.Tensor:  # It parses its arguments itself.
        return []
    try:
        return [inspect.signature(function)]
    except (TypeError, ValueError):
        pass
    is_class = inspect.isclass(function)
    function = function.__init__ if is_class else function
    pattern = rf"^(?:\d+\. )?{getattr(function, '__name__', '')}\((.*)\) -> "
    signatures = []
    for listed in re.findall(pattern, function.__doc__ or "", re.MULTILINE):
        named = re.findall(r"(?:^|, )(\w+): (.*?)(?=, \w+: |$)", listed)[is_class:]
        kind, required = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        parameters = [
            inspect.Parameter(
                f"{name}_" if iskeyword(name) else name,
                kind,
                default=None if " = " in rest else required,
            )
            for name, rest in named
        ]
        signatures.append(inspect.Signature(parameters, __validate_parameters__=False))
    return signatures


def _kind_of(name):
    for word, path in _KINDS.items():
        if name == word or name.endswith(f"_{word}"):
            return path, _imported(path)
    return "", _UNKNOWN


def _set_by_init(kind):
    code = getattr(kind.__init__, "__code__", None)
    return re.findall(r"self\.(\w+) =", inspect.getsource(code)) if code else []


def _imported(path):
    try:
        return import_module(path)
    except ModuleNotFoundError:
        parent, _, name = path.rpartition(".")
        return getattr(_imported(parent), name, _UNKNOWN)
