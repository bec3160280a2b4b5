"""The CUDA source of each tile format, and the arguments of its launches."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from .. import formats
from ..tasks import Call, Task, TaskTable

THREADS = 256
TASKS_PER_LAUNCH = 42
OPTIONS = ("--std=c++17", "--fmad=false")
"""NVRTC's options. A fused multiply-add would round differently from the CPU kernels."""

FORMATS = (*formats.TILE_BYTES, "adaptive")
VARIANTS: dict[str, dict[str, int]] = {
    "general": {},
    "fast": {},
    "fast6": {"encode": 6, "decode": 6},
}
"""Each variant's kernels that differ from `_BLOCKS_PER_SM`. Six blocks keep more loads in flight,
but leave too few registers for a sum. All variants but `general` try fast_paths.cuh first."""
DEFAULT_VARIANT = "general"
"""The variant that training runs. It must have passed on a GPU: see CONTRIBUTING.md."""
FAST_FORMATS = ("int8", "int4")

_TILES_PER_BLOCK = THREADS // 8
_OF_CHANGES = THREADS // 32 * formats.CHANGES_TILE // formats.TILE
"""The same for the changes of weights, where each warp takes one of their larger tiles."""
_BLOCKS_PER_SM = 4
"""The blocks that must fit an SM: 64 registers a thread, or the path for zeros halves occupancy."""
_HEAD, _TASK = struct.Struct("<3q2d2iqd"), struct.Struct(f"<{len(Task.__annotations__) + 1}q")
_FIRST_SETTING = Call._fields.index("sources")
"""A `Launch` starts with its number of tasks, and then has a `Call`'s fields from this one on."""
LAUNCH_BYTES = _HEAD.size + TASKS_PER_LAUNCH * _TASK.size
_UNUSED = memoryview(bytes(TASKS_PER_LAUNCH * _TASK.size))
_LAUNCHES = [
    struct.Struct(f"{_HEAD.format}{used // 8}q{LAUNCH_BYTES - _HEAD.size - used}x")
    for used in range(0, (TASKS_PER_LAUNCH + 1) * _TASK.size, _TASK.size)
]
"""A whole `Launch`, by its number of tasks."""


def variants_of(name: str) -> list[str]:
    return list(VARIANTS) if name in FAST_FORMATS else ["general"]


def entry_point(call: Call, variant: str = DEFAULT_VARIANT) -> str:
    name = f"{call.format}_{call.kernel}{'_feedback' if call.feedback else ''}".replace("-", "_")
    return f"{name}_{variant}" if _is_fast(call.format, variant) else name


def calls_of(name: str) -> list[Call]:
    """A call for each kernel of a format."""
    if name == formats.CHANGES:
        return [Call(kernel, name) for kernel in ("checksum", "measure", "encode", "decode")]
    if name == "residual":
        return [Call("encode", name), Call("decode", name)]
    calls = [Call("encode", name, feedback) for feedback in (False, True)]
    if name != "level":
        calls += [Call("merge", name, feedback) for feedback in (False, True)]
        calls += [Call("decode", name), Call("collect", name)]
    return calls


@cache
def source_of(*names: str, variant: str = DEFAULT_VARIANT) -> str:
    order = ["tile.cuh", "formats.cuh", "zeros.cuh", "kernels.cu", "changes.cuh"]
    order += ["fast_paths.cuh"] if any(_is_fast(name, variant) for name in names) else []
    files = [Path(__file__).with_name(name) for name in order]
    parts = [*_constants(), *(file.read_text(encoding="utf-8") for file in files)]
    parts += [_levels(name) for name in names if name in formats.FOUR_BIT_LEVELS]
    parts += [definition_of(call, variant) for name in names for call in calls_of(name)]
    return "\n".join(parts)


def definition_of(call: Call, variant: str) -> str:
    struct_name = call.format.title().replace("-", "")
    body, blocks = f"{call.kernel}<{struct_name}, {call.feedback:d}>(launch)", _BLOCKS_PER_SM
    if call.format == formats.CHANGES:
        body = f"changes::{call.kernel}(launch)"
    elif _is_fast(call.format, variant):
        body, blocks = f"if (!fast::{body}) {body}", VARIANTS[variant].get(call.kernel, blocks)
    if call.format in formats.GUARDED_FORMATS and call.kernel in ("encode", "merge"):
        body += f"; guard<{struct_name}, {call.kernel == 'merge':d}>(launch)"
    return (
        f'extern "C" __global__ void __launch_bounds__(THREADS, {blocks}) '
        f"{entry_point(call, variant)}(const Launch launch) {{ {body}; }}"
    )


def launches(call: Call, tasks: Sequence[Task]) -> Iterator[tuple[int, bytes]]:
    """The number of blocks, and the `Launch` struct, of each launch that the tasks need."""
    tiles_per_block = _OF_CHANGES if call.format == formats.CHANGES else _TILES_PER_BLOCK
    settings = call[_FIRST_SETTING:]
    if type(tasks) is TaskTable:
        if tiles_per_block not in tasks.grids:
            tasks.grids[tiles_per_block] = _grids(tasks, tiles_per_block)
        tasks.rows[:, -1], grids = tasks.grids[tiles_per_block]
        for start, blocks in grids:
            rows = tasks.rows[start : start + TASKS_PER_LAUNCH]
            head, rest = _HEAD.pack(len(rows), *settings), _UNUSED[rows.nbytes :]
            yield blocks, b"".join((head, rows.data, rest))
        return
    for start in range(0, len(tasks), TASKS_PER_LAUNCH):
        batch, blocks = tasks[start : start + TASKS_PER_LAUNCH], 0
        fields = [len(batch), *settings]
        for task in batch:
            fields += *task, blocks
            # Not `task.tiles`, whose two calls would take as long as the rest of this loop.
            blocks -= task.rows * (-task.width // formats.TILE) // tiles_per_block
        yield blocks, _LAUNCHES[len(batch)].pack(*fields)


def _grids(tasks: TaskTable, tiles_per_block: int) -> tuple[np.ndarray, list[tuple[int, int]]]:
    """Each task's first block within its launch, and each launch's first task and its blocks."""
    blocks = -(tasks.column("rows") * (-tasks.column("width") // formats.TILE) // tiles_per_block)
    before, starts = blocks.cumsum() - blocks, np.arange(0, len(tasks), TASKS_PER_LAUNCH)
    firsts = before - before[starts].repeat(TASKS_PER_LAUNCH)[: len(tasks)]
    return firsts, list(zip(starts.tolist(), np.add.reduceat(blocks, starts).tolist()))


def _is_fast(name: str, variant: str) -> bool:
    if variant not in VARIANTS:
        raise ValueError(f"the CUDA kernels' variants are {', '.join(VARIANTS)}, not {variant!r}")
    return variant != "general" and name in FAST_FORMATS


def _constants() -> Iterator[str]:
    yield f"constexpr int THREADS = {THREADS}, TASKS_PER_LAUNCH = {TASKS_PER_LAUNCH};"
    yield f"constexpr int CHANGES_TILE = {formats.CHANGES_TILE};"
    for number, odd in enumerate(formats.HASH_FACTORS):
        yield f"constexpr unsigned HASH_{number} = {odd};"
    for name in ("LEVEL_SHIFT", "LEVEL_OFFSET", "TOP_LEVEL", "HUGE_STEP_BITS", "GUARD_CODE"):
        yield f"constexpr unsigned {name} = {getattr(formats, name)};"
    for name in ("FP16_LARGEST", "BF16_LARGEST"):
        yield f"constexpr float {name} = {getattr(formats, name)};"
    for bits, factor in formats.COARSE_STEPS.items():
        yield f"constexpr float COARSE_STEP_{bits} = {factor};"


def _levels(name: str) -> str:
    def function(called: str, values: Sequence[float]) -> str:
        choices = "".join(f"number == {at} ? float({value}) : " for at, value in enumerate(values))
        return f"static INLINE float {called}(int number) {{ return {choices}0.0f; }}"

    levels, title = formats.FOUR_BIT_LEVELS[name], name.title()
    return (
        f"struct {title}Levels {{ static constexpr int COUNT = {len(levels)};\n"
        f"{function('level', levels)}\n{function('border', formats.borders_of(levels))} }};\n"
        f"typedef FourBitCodebook<{title}Levels> {title};"
    )
