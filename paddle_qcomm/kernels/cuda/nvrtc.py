"""Compiles the CUDA source with NVRTC, which needs no GPU, and caches the result on disk."""

from __future__ import annotations

import ctypes
import hashlib
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path

from .source import OPTIONS

_MAJORS = 12, 13
"""NVRTC's major versions, in the order of choice. 13 needs a newer driver, and lacks sm_70."""


class Nvrtc:
    """One NVRTC library. NVIDIA's bindings would load only that of their own major version."""

    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        self._library.nvrtcGetErrorString.restype = c_char_p
        major, minor, count = c_int(), c_int(), c_int()
        self._call("nvrtcVersion", byref(major), byref(minor))
        self.version = major.value, minor.value
        # NVRTC opens this by its name alone, and some wheels lack the run path that would find it.
        builtins = Path(path).with_name(f"libnvrtc-builtins.so.{major.value}.{minor.value}")
        if builtins.is_absolute() and builtins.exists():
            ctypes.CDLL(str(builtins))
        self._call("nvrtcGetNumSupportedArchs", byref(count))
        architectures = (c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", architectures)
        self.architectures = list(architectures)

    def compile(self, source: str, options: list[str]) -> bytes:
        program = c_void_p()
        self._call(
            "nvrtcCreateProgram", byref(program), source.encode(), b"qcomm.cu", 0, None, None
        )
        try:
            words = (c_char_p * len(options))(*map(str.encode, options))
            if self._library.nvrtcCompileProgram(program, len(options), words):
                log = self._output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise RuntimeError(f"NVRTC failed with {' '.join(options)}: {log.strip()}")
            return self._output(program, "CUBIN")
        finally:
            self._library.nvrtcDestroyProgram(byref(program))

    def _output(self, program: c_void_p, kind: str) -> bytes:
        size = c_size_t()
        self._call(f"nvrtcGet{kind}Size", program, byref(size))
        output = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{kind}", program, output)
        return output.raw

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            error = self._library.nvrtcGetErrorString(status).decode()
            raise RuntimeError(f"NVRTC failed in {name}: {error}")


def nvrtc_for(architecture: int, driver_major: int = _MAJORS[-1]) -> Nvrtc:
    """The first library that knows the GPU, and whose code the driver can load."""
    if driver_major < _MAJORS[0]:
        raise RuntimeError(
            f"the driver is for CUDA {driver_major}, and qcomm needs CUDA 12 or later"
        )
    found = []
    for nvrtc in _installed():
        if architecture in nvrtc.architectures and nvrtc.version[0] <= driver_major:
            return nvrtc
        found.append(nvrtc)
    if not found:
        raise ImportError("NVRTC 12 or 13 is not installed")
    reasons = dict.fromkeys(_why_not(nvrtc, architecture, driver_major) for nvrtc in found)
    # Version 13 is another package, which can stand beside the version 12 that Paddle pins.
    needs_12 = driver_major == 12 or architecture < 75
    package = "nvidia-cuda-nvrtc-cu12" if needs_12 else "nvidia-cuda-nvrtc"
    raise RuntimeError(
        f"no NVRTC can compile for this GPU, an sm_{architecture}: {'; '.join(reasons)}. "
        f"Run `pip install --upgrade {package}`"
    )


def cubin_for(source: str, architecture: int, nvrtc: Nvrtc | None = None) -> bytes:
    """Compiles to machine code, since a driver refuses the PTX of an NVRTC newer than itself."""
    nvrtc = nvrtc or nvrtc_for(architecture)
    options = [*OPTIONS, f"--gpu-architecture=sm_{architecture}"]
    key = hashlib.sha256(repr([source, options, nvrtc.version]).encode())
    path = _cache_folder() / f"{key.hexdigest()[:32]}.cubin"
    try:
        stored = path.read_bytes()
    except OSError:
        stored = b""
    digest, cubin = stored[:32], stored[32:]
    if digest != hashlib.sha256(cubin).digest():
        cubin = nvrtc.compile(source, options)
        _store(path, hashlib.sha256(cubin).digest() + cubin)
    return cubin


def _why_not(nvrtc: Nvrtc, architecture: int, driver_major: int) -> str:
    name = "NVRTC {}.{}".format(*nvrtc.version)
    if architecture in nvrtc.architectures:
        return f"{name} is too new for a driver for CUDA {driver_major}"
    if architecture < min(nvrtc.architectures):
        return f"{name} starts at sm_{min(nvrtc.architectures)}"
    return f"{name} is too old for it"


def _installed() -> Iterator[Nvrtc]:
    """NVIDIA's wheels, whichever package brought them, and then the system's libraries."""
    names = [f"libnvrtc.so.{major}" for major in _MAJORS]
    roots = [Path(folder, "nvidia").absolute() for folder in sys.path]
    paths = [str(file) for name in names for root in roots for file in root.glob(f"*/lib/{name}")]
    return filter(None, map(_load, [*paths, *names]))


@cache
def _load(path: str) -> Nvrtc | None:
    try:
        return Nvrtc(path)
    except OSError:
        if os.path.isabs(path):  # It is there, but broken.
            raise
        return None


def _cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("QCOMM_CACHE_DIR") or Path(caches, "paddle_qcomm"))


def _store(path: Path, data: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Under another name first, since the ranks of a host compile at the same time.
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(data)
        os.replace(file.name, path)
    except OSError as error:
        warnings.warn(
            f"qcomm cannot cache its CUDA kernels, so each process compiles them again ({error}). "
            "Set QCOMM_CACHE_DIR to a writable folder.",
            stacklevel=2,
        )
