"""Device functions that several kernels share."""

import triton
import triton.language as tl

from moe_layers.kernels import dropout
from moe_layers.kernels.triton_backend import launch

_INTERPRETED = tl.constexpr(launch.INTERPRETED)
_COLUMN_STEP = tl.constexpr(dropout.COLUMN_STEP)
_FIRST_MIXER = tl.constexpr(dropout.MIXERS[0])
_SECOND_MIXER = tl.constexpr(dropout.MIXERS[1])


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if _INTERPRETED:  # its bf16 matmul is wrong
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if _INTERPRETED and dtype == tl.bfloat16:  # it truncates where a GPU rounds
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
        result = rounded.to(tl.uint16).to(dtype, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def store(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask=mask)


@triton.jit
def activate(
    x: tl.tensor, FUNCTION: tl.constexpr, CLAMP: tl.constexpr, SIGMOID_SLOPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The function's value and slope. NaN goes through, which `tl.maximum` would not let it."""
    if CLAMP is not None:
        beyond = x > CLAMP
        x = tl.where(beyond, CLAMP, x)
    if FUNCTION == "silu":
        steep = x if SIGMOID_SLOPE == 1 else x * SIGMOID_SLOPE
        gate = tl.sigmoid(steep)
        value, slope = x * gate, gate * (1 + steep * (1 - gate))
    elif FUNCTION == "gelu":
        below = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value, slope = x * below, below + x * tl.exp(-0.5 * x * x) * 0.3989422804014327
    elif FUNCTION == "gelu_tanh":
        gate = tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
        inner_slope = 1.5957691216057308 + 0.21406444881780073 * x * x
        value, slope = x * gate, gate + x * gate * (1 - gate) * inner_slope
    elif FUNCTION == "relu":
        value, slope = tl.where(x <= 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    else:
        positive = tl.where(x <= 0, 0.0, x)
        value, slope = positive * positive, 2 * positive
    if CLAMP is not None:
        slope = tl.where(beyond, 0.0, slope)
    return value, slope


@triton.jit
def linear_half(x: tl.tensor, CLAMP: tl.constexpr, OFFSET: tl.constexpr) -> tl.tensor:
    if CLAMP is not None:
        x = tl.where(x > CLAMP, CLAMP, tl.where(x < -CLAMP, -CLAMP, x))
    if OFFSET != 0:
        x += OFFSET
    return x


@triton.jit
def dropout_multipliers(
    keys: tl.tensor, columns: tl.tensor, threshold: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """0 or `scale`, by the hash in `dropout.py`."""
    bits = keys.to(tl.uint32, bitcast=True) + columns.to(tl.uint32) * _COLUMN_STEP
    bits = (bits ^ (bits >> 16)) * _FIRST_MIXER
    bits = (bits ^ (bits >> 15)) * _SECOND_MIXER
    return tl.where((bits >> 8).to(tl.int32) >= threshold, scale, 0.0)
