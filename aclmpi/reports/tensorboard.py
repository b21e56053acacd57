"""A method's learning curves as a TensorBoard log, which grows while the method trains."""

import io
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from aclmpi.storage.files import write_bytes, writing

Points = Iterable[tuple[int, float]]


class Log:
    """One file with a fixed name, which a resumed run begins again, so nothing is there twice."""

    def __init__(self, folder: Path) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self.path, self._event = folder / "events.out.tfevents.aclmpi", Event
        self._reached: dict[str, int] = {}
        write_bytes(
            self.path, _records([Event(wall_time=time.time(), file_version="brain.Event:2")])
        )

    def extend(self, curves: Mapping[str, Points]) -> None:
        """With the points that lie beyond those in the file."""
        events = []
        for name, points in curves.items():
            tag = (
                f"train/{name}" if name.startswith("loss") else f"test/{name.removeprefix('test_')}"
            )
            for step, value in points:
                if step > self._reached.get(tag, -1):
                    self._reached[tag] = step
                    events.append(self._event(wall_time=time.time(), step=step))
                    events[-1].summary.value.add(tag=tag, simple_value=value)
        with writing(self.path), self.path.open("ab") as file:
            file.write(_records(events))


def _records(events: list[Any]) -> bytes:
    from tensorboard.summary.writer.record_writer import RecordWriter

    file = io.BytesIO()
    for event in events:
        RecordWriter(file).write(event.SerializeToString())
    return file.getvalue()
