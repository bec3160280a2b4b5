"""Describes the public interface, and finds what a later one has taken away from it.

As a script, with a release first on PYTHONPATH, it adds the named part of that release's
interface to a folder: `python tests/helpers/interface.py FOLDER paddlenlp`.
"""

import argparse
import dataclasses
import inspect
import json
import runpy
import sys
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import paddle_qcomm as qcomm

RELEASE = Path(__file__).parents[1] / "golden" / "release_0.1.0"
_REQUIRED = "<required>"


def describe(part):
    """Each public name, with the facts about it that users rely on."""
    if part != "core":
        return dict(_module(f"paddle_qcomm.{part}"))
    describers = (_returned_objects, _configs, _codec_names, _command_line, _packaging)
    return dict([*_module("paddle_qcomm"), *(pair for one in describers for pair in one())])


def released(part):
    """The names that the release's docs showed, with their facts."""
    names = {}
    for file in (RELEASE / f"interface_{part}.json", *RELEASE.glob(f"interface_{part}_*.json")):
        names.update(json.loads(file.read_text()))
    return {
        name: facts
        for name, facts in names.items()
        if not any(fnmatchcase(name, pattern) for pattern in UNDOCUMENTED)
    }


# The golden files have these too, but they are free to change.
UNDOCUMENTED = [
    "paddle_qcomm.__version__",
    "paddle_qcomm.*.QCommArguments.train_batch_size",
    "paddle_qcomm.*.QCommCallback.attach",
    "GradSync().config",
    "GradSync().stats.error",
    "GradSync().stats.seconds",
    "GradSync().stats.since",
    "GradSync().stats.timed_steps",
    "get_codec().bits",
    "qcomm --version",
    "qcomm* -h",
    "qcomm* --help",
]
# Each has an upgrade step in the changelog.
CHANGED_ON_PURPOSE = {
    ("config bucket_mb", "default"): "None",
    ("diloco local_steps", "default"): "30",
    ("diloco outer_lr", "default"): "0.8",
    ("diloco outer_momentum", "default"): "0.75",
}
GONE_ON_PURPOSE = "qcomm bench --params", "qcomm bench --step-seconds"


def breaks(old, new):
    """What would stop a user of `old` from running on `new`, in words."""
    found = [f"{name} is gone" for name in old if name not in (*new, *GONE_ON_PURPOSE)]
    for name, facts in new.items():
        if name not in old:
            if facts.get("required") and name.rpartition(" ")[0] in old:
                found.append(f"{name} is new, and required")
            continue
        for key, before in old[name].items():
            now = facts.get(key)
            is_kept = now in (before, CHANGED_ON_PURPOSE.get((name, key), before))
            if not is_kept and not (key in facts and _ALLOWED.get(key, _never)(before, now)):
                found.append(f"{name}: {key} was {before}, and is {now}")
    return found


def _never(before, now):
    return False


def _grew(before, now):
    return now is None or (before is not None and set(before) <= set(now))


def _takes_the_same_calls(before, now):
    """Parameters are [name, kind, default]."""
    known = {name: (at, kind, default) for at, (name, kind, default) in enumerate(now)}
    for at, (name, kind, default) in enumerate(before):
        if kind.startswith("VAR_"):
            if all(kind != other for _, other, _ in now):
                return False
            continue
        if name not in known:
            return False
        new_at, new_kind, new_default = known.pop(name)
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
            return False
        if (kind != "KEYWORD_ONLY" and new_at != at) or default not in (_REQUIRED, new_default):
            return False
    return all(one != _REQUIRED or kind.startswith("VAR_") for _, kind, one in known.values())


# The changes to a fact that break no user. Any other does.
_ALLOWED = {
    "parameters": _takes_the_same_calls,
    "bases": _grew,
    "choices": _grew,
    "default includes": _grew,
    "abstract": lambda before, now: set(now) <= set(before),
    "required": lambda before, now: not now,
    "least": lambda before, now: now is None or (before is not None and now <= before),
    "most": lambda before, now: now is None or (before is not None and now >= before),
}


def parameters(function):
    def shown(default):
        if default is inspect.Parameter.empty:
            return _REQUIRED
        return "<marker>" if type(default) is object else repr(default)

    found = inspect.signature(function).parameters.values()
    return [[one.name, one.kind.name, shown(one.default)] for one in found]


def _is_ours(kind):
    return kind.__module__.partition(".")[0] == "paddle_qcomm"


def _module(name):
    module = import_module(name)
    exports = {key: getattr(module, key) for key in module.__all__}
    for key, value in exports.items():
        if inspect.isclass(value):
            yield from _class(f"{name}.{key}", value, exports.values())
        else:
            yield f"{name}.{key}", {"parameters": parameters(value)} if callable(value) else {}


def _class(name, kind, exports):
    """Without what it has from another package's class, which changes with that package."""
    foreign = [base for base in kind.__mro__ if not _is_ours(base)]
    parents = [one for base in kind.__mro__ if _is_ours(base) for one in base.__bases__]
    facts = {
        "bases": sorted({one.__name__ for one in parents if one in exports or one in foreign}),
        "abstract": sorted(getattr(kind, "__abstractmethods__", ())),
    }
    facts["bases"] = [one for one in facts["bases"] if one not in ("object", "ABC")]
    maker = next(base for base in kind.__mro__ if "__init__" in vars(base))
    if _is_ours(maker) and not dataclasses.is_dataclass(kind):
        facts["parameters"] = parameters(kind)
    yield name, facts
    inherited = {key for base in foreign for key in dir(base)}
    inherited.update(key for base in foreign for key in getattr(base, "__dataclass_fields__", ()))
    yield from _members(name, kind, set(dir(kind)) - inherited)
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if field.name not in inherited:
            required = field.default is field.default_factory is dataclasses.MISSING
            default = _REQUIRED if required else repr(field.default)
            yield f"{name} --{field.name}", {"default": default, "required": required}


def _members(name, owner, keys):
    for key in sorted(key for key in keys if not key.startswith("_")):
        value = getattr(owner, key)
        yield f"{name}.{key}", {"parameters": parameters(value)} if callable(value) else {}


def _returned_objects():
    import paddle

    sync, tensor = qcomm.GradSync(paddle.nn.Linear(2, 2)), paddle.ones([2])
    yield from _members("GradSync()", sync, vars(sync))
    yield from _members("GradSync().stats", sync.stats, dir(sync.stats))
    sync.close()
    task = qcomm.all_reduce(tensor, sync_op=False)
    yield from _members("all_reduce()", task, dir(task))
    # A codec's other methods are for the collectives.
    codec = qcomm.get_codec("int8")
    wanted = {*dir(qcomm.Codec), "name", "bits"}
    yield from _members("get_codec()", codec, wanted & set(dir(codec)))


def _configs():
    config = qcomm.Config(diloco={}, rules=[{"match": "*", "codec": "none"}])
    for name, section in [("config", config), ("rule", config.rules[0]), ("diloco", config.diloco)]:
        yield name, {}
        for key, field in type(section).model_fields.items():
            bounds = {"least": _bound(field, "ge", "gt"), "most": _bound(field, "le", "lt")}
            default = {} if field.is_required() else {"default": repr(field.default)}
            yield f"{name} {key}", {"required": field.is_required(), **default, **bounds}


def _bound(field, *names):
    found = (getattr(one, name) for one in field.metadata for name in names if hasattr(one, name))
    return next(found, None)


def _codec_names():
    from paddle_qcomm.config import names as codec_names

    for name in (*codec_names.BUILT_IN, *codec_names.ALIASES):
        yield f"codec {name}", {"means": qcomm.get_codec(name).name}
    yield "codec auto", {"means": qcomm.Config(codec="auto").codec}
    (rule,) = qcomm.Config(rules=[{"match": "*", "codec": "fp32_max_grad"}]).rules
    yield "codec fp32_max_grad", {"means": rule.codec}


class _Parsing(Exception):
    """Stops the command, and carries its parser."""


def _command_line():
    from paddle_qcomm.cli.main import main

    def stop(parser, *args, **kwargs):
        raise _Parsing(parser)

    try:
        with patch.object(argparse.ArgumentParser, "parse_known_args", stop):
            main([])
    except _Parsing as stopped:
        yield from _command("qcomm", stopped.args[0])


def _command(name, parser):
    yield name, {}
    places = (f"argument{number}" for number in range(1, 100))
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from _command(f"{name} {command}", inner)
            continue
        facts = {"required": action.required, "choices": action.choices and list(action.choices)}
        # The rest of the line is one kind of value, whichever way argparse is asked for it.
        is_rest = action.nargs in (argparse.PARSER, argparse.REMAINDER)
        facts["values"] = "the rest" if is_rest else action.nargs
        if action.dest == "codecs":  # A new codec may join these.
            facts["default includes"] = list(action.default)
        elif not action.required:
            facts["default"] = repr(action.default)
        for flag in action.option_strings or [next(places)]:
            yield f"{name} {flag}", facts


def _packaging():
    with patch("setuptools.setup") as setup:
        runpy.run_path(str(Path(qcomm.__file__).parents[1] / "setup.py"))
    settings = setup.call_args.kwargs
    yield from ((f"extra {name}", {}) for name in settings["extras_require"])
    for script in settings["entry_points"]["console_scripts"]:
        yield f"script {script.split()[0]}", {}


if __name__ == "__main__":
    folder, part = sys.argv[1:]
    lines = [f" {json.dumps(name)}: {json.dumps(facts)}" for name, facts in describe(part).items()]
    with Path(folder, f"interface_{part}.json").open("x") as file:  # Never over an earlier one.
        file.write("{\n" + ",\n".join(lines) + "\n}\n")
