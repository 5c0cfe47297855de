"""Element types. NaNs and infinities are told from their bits, so that no type needs a library that knows it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class DType:
    """An element type, of `size` bytes."""

    name: str
    """The name in torch and numpy."""
    size: int
    code: str | None = None
    """The name in safetensors, if that has the type."""
    infinity: int | None = None
    """The lowest bit pattern, sign aside, that is not finite."""
    nan: int | None = None
    """The bit pattern of NaN, for types that have no other that is not finite."""
    lanes: int = 1
    """The number of floats in an element: 2 for a complex type."""
    is_packed: bool = False
    """Elements share bytes, as in quantized blocks. Such a tensor is carried as its plain bytes."""

    @property
    def is_float(self) -> bool:
        return self.infinity is not None or self.nan is not None


_ALL = (
    DType("bool", 1, "BOOL"),
    *(DType(f"int{bits}", bits // 8, f"I{bits}") for bits in (8, 16, 32, 64)),
    *(DType(f"uint{bits}", bits // 8, f"U{bits}") for bits in (8, 16, 32, 64)),
    DType("float16", 2, "F16", 0x7C00),
    DType("bfloat16", 2, "BF16", 0x7F80),
    DType("float32", 4, "F32", 0x7F80_0000),
    DType("float64", 8, "F64", 0x7FF0 << 48),
    DType("complex32", 4, None, 0x7C00, lanes=2),
    DType("complex64", 8, "C64", 0x7F80_0000, lanes=2),
    DType("complex128", 16, None, 0x7FF0 << 48, lanes=2),
    DType("float8_e4m3fn", 1, "F8_E4M3", 0x7F),
    DType("float8_e5m2", 1, "F8_E5M2", 0x7C),
    DType("float8_e4m3fnuz", 1, "F8_E4M3FNUZ", nan=0x80),
    DType("float8_e5m2fnuz", 1, "F8_E5M2FNUZ", nan=0x80),
    DType("float8_e8m0fnu", 1, "F8_E8M0", nan=0xFF),
    DType("float8_e4m3b11fnuz", 1, nan=0x80),
    DType("float8_e3m4", 1, None, 0x70),
    *(DType(f"{sign}int{bits}", 1) for sign in ("", "u") for bits in range(1, 8)),
    *(DType(name, 1) for name in ("float4_e2m1fn", "float4_e2m1fn_x2", "qint8", "quint8", "bits8")),
    DType("qint32", 4),
    DType("bits16", 2),
)
PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
"""Safetensors types of less than a byte."""

BY_NAME = {dtype.name: dtype for dtype in _ALL}
BY_CODE = {dtype.code: dtype for dtype in _ALL if dtype.code}
BY_CODE |= {code: DType(code, 1, code, is_packed=True) for code in PACKED_BITS}
_STORAGES = {
    "Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16",
    "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Bool": "bool",
    "ComplexFloat": "complex64", "ComplexDouble": "complex128", "Untyped": "uint8",
    "QInt8": "qint8", "QUInt8": "quint8", "QInt32": "qint32", "QUInt4x2": "uint8", "QUInt2x4": "uint8",
}  # fmt: skip


def storage_dtype(name: str) -> DType | None:
    """The dtype of one of torch's storage classes, such as `FloatStorage`."""
    return BY_NAME.get(_STORAGES.get(name.removesuffix("Storage"), ""))


def count_non_finite(dtype: DType, elements: NDArray[np.void]) -> int:
    """Count the NaNs and infinities among raw elements of a floating type."""
    width = dtype.size // dtype.lanes
    bits = (np.ascontiguousarray(elements) if dtype.lanes > 1 else elements).view(f"<u{width}")
    if dtype.infinity is None:
        return int(np.count_nonzero(bits == dtype.nan))
    sign = 1 << (8 * width - 1)
    # The largest pattern read as signed is the largest positive value, and read as unsigned the largest negative one.
    if int(bits.view(f"<i{width}").max()) < dtype.infinity and int(bits.max()) < sign + dtype.infinity:
        return 0
    return int(np.count_nonzero((bits & (sign - 1)) >= dtype.infinity))


def to_float32(dtype: DType, elements: NDArray[np.void]) -> NDArray[np.float32]:
    """Convert raw elements of float32, or of a type in `WIDENS`, to float32."""
    if dtype.name == "bfloat16":
        return np.asarray(elements.view("<u2").astype("<u4") << 16).view(np.float32)
    return elements.view(f"<f{dtype.size}").astype(np.float32)


WIDENS = ("float16", "bfloat16")
"""The types that `to_float32` widens, which loses nothing."""
