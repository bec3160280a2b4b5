"""Error feedback: what a codec lost in one step is added to the next step's gradient."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from ..codecs.packers import RESIDUAL, packer_for
from ..codecs.pieces import Matrix, TileRange
from ..kernels.formats import TILE
from ..paddle_compat import tensors
from ..serialization.schemas import ResidualState

Fits = Callable[[str, Matrix], bool]
_RUN_BYTES = RESIDUAL.nbytes(1 << 21)
_TILES_AT_ONCE = 1 << 12


class Residual(NamedTuple):
    matrix: Matrix
    payload: Tensor
    loss_scale: float
    """What the gradients that it was lost from were multiplied by."""


class ErrorFeedback:
    """This rank's residuals, by the key of their part. A residual that is missing is zero."""

    def __init__(self) -> None:
        self._residuals: dict[str, Residual] = {}
        self.unread: Tensor | None = None
        """Whether a sum was not finite. It stays on the device until other flags are read."""

    def __bool__(self) -> bool:
        return bool(self._residuals)

    def __contains__(self, key: str) -> bool:
        return key in self._residuals

    def residual(self, key: str, matrix: Matrix, loss_scale: float, device_of: Tensor) -> Tensor:
        kept = self._residuals.get(key)
        if kept and kept.matrix != matrix and kept.matrix == matrix.flattened:
            kept = self._residuals[key] = _by_token(kept, matrix)
        if kept is None or kept.matrix != matrix:
            payload = tensors.zeros(RESIDUAL.nbytes(matrix.tiles * TILE), paddle.uint8, device_of)
        elif kept.loss_scale != loss_scale:
            payload = _rescaled(kept.payload, loss_scale / kept.loss_scale)
        else:
            return kept.payload
        self._residuals[key] = Residual(matrix, payload, loss_scale)
        return payload

    def pay_out(self, key: str, matrix: Matrix, loss_scale: float, values: Tensor) -> None:
        """Add a residual to a gradient that keeps none any more, and forget it."""
        residual = self.residual(key, matrix, loss_scale, values)
        del self._residuals[key]
        packer = packer_for(RESIDUAL, [values], [residual])
        for first in range(0, matrix.tiles, _TILES_AT_ONCE):
            stop = min(first + _TILES_AT_ONCE, matrix.tiles)
            for rectangle in matrix.rectangles(first, stop):
                piece = TileRange(0, matrix, *rectangle)
                piece.write(values, packer.read(piece))

    def check(self, sums: Sequence[Tensor]) -> None:
        """Note whether these are finite. If not, `end_check` must forget the residuals."""
        flags = [tensors.all_finite(tensor) for tensor in sums]
        finite = [flag.astype("float32") for flag in flags if isinstance(flag, Tensor)]
        if not finite or any(flag is False for flag in flags):
            finite = [paddle.full([], all(flag is True for flag in flags), "float32")]
        if self.unread is not None:
            finite.append(1 - self.unread.astype("float32"))
        self.unread = (1 - paddle.stack(finite).min()).astype("int32")

    def keep(self, fits: Fits) -> None:
        residuals = self._residuals.items()
        self._residuals = {key: kept for key, kept in residuals if fits(key, kept.matrix)}

    def end_check(self, was_not_finite: bool) -> None:
        if was_not_finite:
            self._residuals.clear()
        self.unread = None

    def end_check_alone(self) -> None:
        """`end_check` where all ranks have checked the same sums. It waits for the device."""
        self.end_check(self.unread is not None and bool(tensors.to_host(self.unread)))

    def state_dict(self) -> dict[str, Any]:
        self.end_check_alone()
        return {
            name: {
                "matrix": list(matrix),
                "residual": tensors.copy_of(residual),
                "loss_scale": loss_scale,
            }
            for name, (matrix, residual, loss_scale) in self._residuals.items()
        }

    def set_state_dict(
        self, state: Mapping[str, ResidualState], fits: Fits, device_of: Tensor
    ) -> None:
        loaded = {}
        for name, saved in state.items():
            if fits(name, matrix := Matrix(*saved.matrix)):
                payload = paddle.to_tensor(saved.residual, place=device_of.place)
                loaded[name] = Residual(matrix, payload, saved.loss_scale)
        if dropped := [name for name in state if name not in loaded]:
            warnings.warn(
                f"qcomm drops the saved error feedback of {len(dropped)} parameters, such as "
                f"{dropped[0]}, since the model or the config has changed",
                stacklevel=4,
            )
        self._residuals, self.unread = loaded, None


def _rescaled(payload: Tensor, factor: float) -> Tensor:
    """Scale a residual in place, run by run, as an embedding's fp32 values may take gigabytes."""
    for start in range(0, len(payload), _RUN_BYTES):
        run = tensors.narrow(payload, start, min(start + _RUN_BYTES, len(payload)))
        lost = RESIDUAL.decode(run, [len(run) // RESIDUAL.tile_bytes * TILE])
        tensors.copy_into(run, RESIDUAL.encode(lost * factor))
    return payload


def _by_token(flat: Residual, matrix: Matrix) -> Residual:
    """The saved residual of a head that an earlier release sent as flat values.

    It is converted on the host, since that takes several fp32 copies of the head.
    """
    with tensors.cpu_as_default():
        lost = RESIDUAL.decode(tensors.on_host(flat.payload), [flat.matrix.width])
        whole = TileRange(0, matrix, 0, matrix.rows, 0, matrix.width)
        payload = RESIDUAL.encode(whole.read(lost))
    return Residual(matrix, tensors.moved_to(payload, flat.payload.place), flat.loss_scale)
