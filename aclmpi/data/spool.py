"""Examples' inputs in a temporary file, from which any rows can be read when they are needed.

A source's own files are slow to take single rows from: they may be compressed, or need decoding.
So inputs that memory has no room for are written once, as raw numbers, to a *spool*. The system
removes it when the process ends, however that happens.
"""

import itertools
import math
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from aclmpi.errors import InputError

# A pass over inputs takes about so many values at a time.
BLOCK_VALUES = 2**19


class Spool:
    """A temporary file to which arrays are appended."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="aclmpi-", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, x: "Inputs", dtype: np.dtype | None = None) -> "SpooledInputs":
        """Write some examples, in any `dtype` that is given, and return them as they lie there."""
        dtype = x.dtype if dtype is None else dtype
        start = self._file.tell()
        for block in in_blocks(x):
            self._write(_as_bytes(np.ascontiguousarray(block, dtype)))
        example_bytes = math.prod(x.shape[1:]) * dtype.itemsize
        offsets = start + example_bytes * np.arange(len(x), dtype=np.int64)
        return SpooledInputs(spool=self, offsets=offsets, example_shape=x.shape[1:], dtype=dtype)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill a buffer with the bytes from an offset on. Any thread may call it."""
        while buffer:
            count = os.preadv(self._file.fileno(), [buffer], offset)
            assert count, "The spool ends before its examples do."
            buffer = buffer[count:]
            offset += count

    def _write(self, content: memoryview) -> None:
        try:
            while content:
                content = content[self._file.write(content) :]
        except OSError as error:
            raise InputError(
                f"The examples that memory has no room for cannot be written to "
                f"{tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a folder on a larger "
                "disk, or use more hosts."
            ) from None


@dataclass(frozen=True, kw_only=True, eq=False)
class SpooledInputs:
    """Stands for an array of examples that lie in a spool.

    Picking rows, by a slice, a mask or their numbers, reads nothing. `np.asarray` reads them all.
    """

    spool: Spool
    offsets: np.ndarray  # where each example begins, in bytes
    example_shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.example_shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory that the examples would take."""
        return len(self) * self.example_bytes

    @property
    def example_bytes(self) -> int:
        return math.prod(self.example_shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, rows: slice | np.ndarray) -> "SpooledInputs":
        return replace(self, offsets=self.offsets[rows])

    def __iter__(self) -> Iterator[np.ndarray]:
        return itertools.chain.from_iterable(in_blocks(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        self.read_into(array)
        return array if dtype is None else array.astype(dtype, copy=False)

    def read_into(self, out: np.ndarray) -> None:
        """Fill a contiguous array of this shape and type. Adjacent examples are read in one go."""
        if len(self) == 0:
            return
        size = self.example_bytes
        buffer = _as_bytes(out)
        breaks = (np.flatnonzero(np.diff(self.offsets) != size) + 1).tolist()
        for first, end in itertools.pairwise([0, *breaks, len(self)]):
            self.spool.read_into(buffer[first * size : end * size], int(self.offsets[first]))


# Some examples' inputs, in memory or not.
Inputs = np.ndarray | SpooledInputs


def in_blocks(x: Inputs) -> Iterator[np.ndarray]:
    """Yield the examples in order, as arrays of about `BLOCK_VALUES` values."""
    rows = max(1, BLOCK_VALUES // max(math.prod(x.shape[1:]), 1))
    for start in range(0, len(x), rows):
        yield np.asarray(x[start : start + rows])


def concatenate_inputs(parts: Sequence[Inputs]) -> Inputs:
    """Return the examples one after another, in the widest type. If any are spooled, all are."""
    spools = [x.spool for x in parts if isinstance(x, SpooledInputs)]
    if not spools:
        return np.concatenate(parts)
    spool = spools[0]
    dtype = np.result_type(*{x.dtype for x in parts})

    def in_spool(x: Inputs) -> SpooledInputs:
        if isinstance(x, SpooledInputs) and x.spool is spool and x.dtype == dtype:
            return x
        return spool.append(x, dtype)

    spooled = [in_spool(x) for x in parts]
    return replace(spooled[0], offsets=np.concatenate([x.offsets for x in spooled]))


def _as_bytes(array: np.ndarray) -> memoryview:
    assert array.flags.c_contiguous
    return array.reshape(-1).view(np.uint8).data
