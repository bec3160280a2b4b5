"""Reads the command line. Paddle is imported only once a command needs it."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
from collections.abc import Sequence

from ..config.names import BUILT_IN
from ..requirements import require_paddle
from ..version import __version__


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="qcomm", description="Quantized gradient sync for Paddle."
    )
    parser.add_argument("--version", action="version", version=f"paddle_qcomm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser(
        "check",
        help="validate a config and the install",
        description="Validate a config, and print the device, CCL and kernels that it would use. "
        "Under fleetrun, also compare each collective and some training steps with the exact "
        "result, and time the link. It ends with a report to paste into a bug report.",
    )
    check.add_argument("config", nargs="?", default="int8", help="a codec, a file or inline JSON")
    check.add_argument("--mib", type=_size, default=32, help="of fp32 to time (default: 32)")
    check.add_argument(
        "--timeout",
        type=_size,
        default=300,
        help="seconds after which a stage counts as hung (default: 300)",
    )
    bench = commands.add_parser(
        "bench",
        help="measure each codec on this fleet",
        description="Under fleetrun, time each codec's all-reduce against Paddle's, measure its "
        "error, and recommend one.",
    )
    lossy = [name for name in BUILT_IN if name != "none"]
    bench.add_argument("--codecs", nargs="+", default=lossy, help="default: all built-in ones")
    bench.add_argument(
        "--mib", nargs="+", type=_size, default=[1, 8, 32], help="sizes (default: 1 8 32)"
    )
    bench.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    bench.add_argument("--json", metavar="FILE", help="also write the results here")
    bench.add_argument("--plot", metavar="FILE", help="draw them, as .png, .svg or .pdf")
    run = commands.add_parser(
        "run",
        help="run a training script or any command with compression on",
        description="Run a script, or `-- COMMAND`, and turn compression on in each rank that it "
        "starts, with a Trainer or without.",
        allow_abbrev=False,
    )
    run.add_argument(
        "--qcomm", help="a config or `off`; else the script's `qcomm` argument, or int8"
    )
    profile = commands.add_parser(
        "profile",
        help="see where a job's time goes, and what compression would gain",
        description="Run a script, or `-- COMMAND`, with Paddle's own collectives. Then report "
        "what each step waits for, and predict its time under each config worth trying.",
        allow_abbrev=False,
    )
    profile.add_argument("--steps", type=_steps, default=0, help="end the job after this many")
    profile.add_argument("--json", metavar="FILE", help="also write the report here")
    profile.add_argument("--plot", metavar="FILE", help="draw the step, as .png, .svg or .pdf")
    profile.set_defaults(codec_file=None)
    for command in (run, profile):
        command.add_argument(
            "script", nargs=argparse.PARSER, help="a script or `-- COMMAND`, and its arguments"
        )
    for command in (check, bench, run):
        command.add_argument("--codec-file", help="a Python file that registers your own codec")
    options = parser.parse_args(words)
    try:
        if options.codec_file and not os.path.isfile(options.codec_file):
            raise ValueError(f"--codec-file {options.codec_file}: no such file")
        if options.command in ("run", "profile"):
            from .profile.main import run_profile
            from .run.main import run as run_words

            given = list(sys.argv[1:] if words is None else words)
            # Whether argparse keeps a leading `--` depends on Python's version.
            ours = options.script[1:] if options.script[0] == "--" else options.script
            is_command = given[-len(ours) - 1] == "--"
            if options.command == "profile":
                return run_profile(ours, is_command, options.steps, options.json, options.plot)
            return run_words(ours, is_command, options.qcomm, options.codec_file)
        require_paddle()
        if options.codec_file:
            runpy.run_path(options.codec_file)
        if options.command == "bench":
            from .bench.main import run_bench

            return run_bench(options.codecs, options.mib, options.dtype, options.json, options.plot)
        from .check.main import run_check

        return run_check(options.config, options.mib, options.timeout)
    except (ValueError, RuntimeError, OSError, ModuleNotFoundError) as error:
        print(f"qcomm {options.command}: {error}", file=sys.stderr)
        return 1


def _size(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 4096:
        raise argparse.ArgumentTypeError("expected a whole number from 1 to 4096")
    return int(text)


def _steps(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError("expected a whole number of at least 2")
    return int(text)
