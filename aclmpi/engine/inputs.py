"""Where a rank takes the inputs of a batch from: its device, or else a spool."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from aclmpi.data.spool import Inputs, SpooledInputs

NOT_READ = -1


class InputRows(Protocol):
    """The stored inputs of a rank's training or test examples.

    A caller that goes from client to client says so first, by each one's range of rows.
    """

    def take(self, rows: Tensor) -> Tensor:
        """Return the inputs of any rows, on the device."""

    def expect(self, clients: Sequence[range]) -> None:
        """Take note of the clients that are needed from now on, in their order."""

    def turn_to(self, clients: Sequence[range]) -> None:
        """Have the next of the expected clients at hand. Those before them are done with."""


def open_inputs(x: Inputs, device: torch.device, *, held_bytes: float) -> InputRows:
    """Return the way to these inputs. Of spooled ones, it holds no more than `held_bytes`."""
    if isinstance(x, SpooledInputs):
        return ReadAhead(x, device, held_bytes=held_bytes)
    return OnDevice(torch.from_numpy(x).to(device, non_blocking=True))


@dataclass(frozen=True)
class OnDevice:
    """Inputs that are all on the device. On a CPU, the tensor shares the array's memory."""

    x: Tensor

    def take(self, rows: Tensor) -> Tensor:
        return self.x.index_select(0, rows)

    def expect(self, clients: Sequence[range]) -> None:
        pass

    def turn_to(self, clients: Sequence[range]) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class _Reading:
    """One client's inputs, on their way into the ring or in it."""

    rows: range
    first_place: int
    done: Future[None]


class ReadAhead:
    """Spooled inputs. A thread reads the expected clients into a ring, as far as that has room.

    Any other row, and a client that is larger than the ring, is read when it is taken.
    """

    def __init__(self, x: SpooledInputs, device: torch.device, *, held_bytes: float) -> None:
        self._x = x
        self._device = device
        self._capacity = int(min(len(x), held_bytes / x.example_bytes))  # in examples
        self._place_of_row = np.full(len(x), NOT_READ)  # set for the clients that are at hand
        self._readings: deque[_Reading] = deque()
        self._waiting: deque[range] = deque()  # expected, and yet to get room
        self._next_place = 0
        self._free_places = self._capacity

    def take(self, rows: Tensor) -> Tensor:
        numbers = rows.cpu().numpy()
        places = self._place_of_row[numbers]
        if places.size and places.min() != NOT_READ:
            x = self._ring.take(places, axis=0)
        else:
            x = np.asarray(self._x[numbers])
        return torch.from_numpy(x).to(self._device)

    def expect(self, clients: Sequence[range]) -> None:
        expected = self._that_fit(clients)
        # What was read ahead for this round stays. What came before it goes.
        while any(
            place >= len(expected) or reading.rows != expected[place]
            for place, reading in enumerate(self._readings)
        ):
            self._release_first()
        self._waiting = deque(expected[len(self._readings) :])
        self._read_on()

    def turn_to(self, clients: Sequence[range]) -> None:
        wanted = self._that_fit(clients)
        if not wanted:
            return
        while self._readings and self._readings[0].rows != wanted[0]:
            self._release_first()
        while not self._readings and self._waiting and self._waiting[0] != wanted[0]:
            self._waiting.popleft()
        self._read_on()
        for reading, _ in zip(self._readings, wanted, strict=False):
            reading.done.result()
            rows = reading.rows
            places = reading.first_place + np.arange(len(rows))
            self._place_of_row[rows.start : rows.stop] = places % self._capacity

    def _that_fit(self, clients: Sequence[range]) -> list[range]:
        return [rows for rows in clients if 0 < len(rows) <= self._capacity]

    def _release_first(self) -> None:
        reading = self._readings.popleft()
        reading.done.result()  # its places must not be written to later
        self._place_of_row[reading.rows.start : reading.rows.stop] = NOT_READ
        self._free_places += len(reading.rows)

    def _read_on(self) -> None:
        """Start to read waiting clients, for as long as the ring has room."""
        while self._waiting and len(self._waiting[0]) <= self._free_places:
            rows = self._waiting.popleft()
            x = self._x[rows.start : rows.stop]
            done = self._reader.submit(_read_into_ring, x, self._ring, self._next_place)
            self._readings.append(_Reading(rows=rows, first_place=self._next_place, done=done))
            self._next_place = (self._next_place + len(rows)) % self._capacity
            self._free_places -= len(rows)

    @cached_property
    def _ring(self) -> np.ndarray:
        return np.empty((self._capacity, *self._x.example_shape), self._x.dtype)

    @cached_property
    def _reader(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, thread_name_prefix="aclmpi-read-ahead")


def _read_into_ring(x: SpooledInputs, ring: np.ndarray, first_place: int) -> None:
    before_end = min(len(x), len(ring) - first_place)
    x[:before_end].read_into(ring[first_place : first_place + before_end])
    x[before_end:].read_into(ring[: len(x) - before_end])
