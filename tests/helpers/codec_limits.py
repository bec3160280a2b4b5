"""Every registered codec, the example's own among them, with the error that it may have."""

from runpy import run_path

from harness import ROOT
from paddle_qcomm.config import names as codec_names

run_path(str(ROOT / "examples/own_codec.py"))
EVERY_CODEC = codec_names.names()

ERROR_LIMITS = {
    "none": 0,
    "fp16": 0.0005,
    "bf16": 0.004,
    "scaled-fp16": 0.0005,
    "fp8": 0.035,
    "int8": 0.008,
    "int4": 0.15,
    "adaptive": 0.23,
    "uniform8bit": 0.045,
    "quantile8bit": 0.055,
    "blockwise8bit": 0.018,
    "float4": 0.16,
    "normfloat4": 0.12,
    "linear8": 0.013,
}
"""On Gaussian values. A single adaptive tile has room for three bits only."""
