"""A method's learning curves as a TensorBoard log, which grows while the method trains."""

import io
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from aclmpi.storage.files import explain_write_errors, write_bytes

# A curve's (step, value) pairs, in order of step.
Points = Iterable[tuple[int, float]]


class Log:
    """One method's event file.

    Its name is fixed, and a resumed run begins it again, so no point is there twice.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / "events.out.tfevents.aclmpi"
        self._last_steps: dict[str, int] = {}  # by tag
        write_bytes(self.path, _serialise([_event(file_version="brain.Event:2")]))

    def extend(self, curves: Mapping[str, Points]) -> None:
        """Append those points of the curves that lie beyond the ones in the file."""
        events = []
        for name, points in curves.items():
            tag = _tag(name)
            for step, value in points:
                if step > self._last_steps.get(tag, -1):
                    self._last_steps[tag] = step
                    event = _event(step=step)
                    event.summary.value.add(tag=tag, simple_value=value)
                    events.append(event)
        with explain_write_errors(self.path), self.path.open("ab") as file:
            file.write(_serialise(events))


def _tag(curve: str) -> str:
    """Return TensorBoard's name for a curve of results.json, such as "test/accuracy"."""
    if curve.startswith("loss"):
        return f"train/{curve}"
    return f"test/{curve.removeprefix('test_')}"


def _event(**fields: Any) -> Any:
    """Return a TensorBoard event with these fields, stamped with the present time."""
    from tensorboard.compat.proto.event_pb2 import Event

    return Event(wall_time=time.time(), **fields)


def _serialise(events: list[Any]) -> bytes:
    """Return events in the record format of an event file."""
    from tensorboard.summary.writer.record_writer import RecordWriter

    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    for event in events:
        writer.write(event.SerializeToString())
    return buffer.getvalue()
