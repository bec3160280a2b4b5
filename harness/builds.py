"""Builds the test device and the stand-in for CUDA's driver, when their source has changed."""

import hashlib
import os
import re
import subprocess
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from paddle_qcomm.kernels.cuda.source import (
    FAST_FORMATS,
    FORMATS,
    VARIANTS,
    calls_of,
    definition_of,
    source_of,
)
from paddle_qcomm.kernels.formats import CHANGES

HARNESS = Path(__file__).parent
COMPILER = ["g++", "-std=c++17", "-O1", "-shared", "-fPIC"]


def _built(name, sources, options, depends_on):
    """The folder that holds the library, and nothing else."""
    key = hashlib.sha256(repr([options, depends_on]).encode()).hexdigest()[:16]
    library = HARNESS.parent / "build" / "tests" / key / name
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        unfinished = library.parent.with_suffix(f".{os.getpid()}")
        subprocess.run(
            [*COMPILER, *options, "-o", unfinished], input=sources, text=True, check=True
        )
        unfinished.replace(library)
    return library.parent


def device_folder():
    paddle, files = (
        find_spec("paddle").submodule_search_locations[0],
        sorted(HARNESS.glob("device/*")),
    )
    options = [
        "-DPADDLE_WITH_CUSTOM_DEVICE",
        "-DPADDLE_WITH_CUSTOM_KERNEL",
        *(str(file) for file in files if file.suffix == ".cc"),
    ]
    options += ["-isystem", f"{paddle}/include", "-isystem", f"{paddle}/include/third_party"]
    core = "-lphi_core" if Path(paddle, "libs/libphi_core.so").exists() else "-lpaddle"
    for folder in ("libs", "base"):
        options += [f"-L{paddle}/{folder}", f"-Wl,-rpath,{paddle}/{folder}"]
    options += [core, "-lcommon"]
    return _built("testdev.so", "", options, [version("paddlepaddle"), *map(Path.read_text, files)])


def cuda_driver_folder():
    host, driver = (HARNESS.joinpath("cuda", name).read_text() for name in ("host.h", "driver.cc"))
    # The variants share their code, so the others add only their entry points.
    kernels = [source_of(*FORMATS, CHANGES, variant="fast")]
    kernels += [
        definition_of(call, variant)
        for variant in VARIANTS
        for name in FAST_FORMATS
        for call in calls_of(name)
        if variant != "fast"
    ]
    counting = re.sub(r"if \(!(fast::.*?\(launch\))", r"if (!counted(\1)", "\n".join(kernels))
    source = "\n".join([host, counting, driver])
    # A GPU faults on a misaligned access. A fortified longjmp refuses to change stacks.
    options = ["-ffp-contract=off", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]
    options += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    return _built("libcuda.so.1", source, [*options, "-x", "c++", "-"], source)
