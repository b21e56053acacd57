"""A method's learning curves as a TensorBoard log."""

import time
from pathlib import Path

from aclmpi.storage.files import atomically


def write_events(folder: Path, curves: dict[str, list[tuple[int, float]]]) -> None:
    """One file with a fixed name, so that a resumed run replaces it and logs nothing twice."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    events = [Event(wall_time=time.time(), file_version="brain.Event:2")]
    for name, points in curves.items():
        tag = "train/loss" if name == "loss" else f"test/{name.removeprefix('test_')}"
        for step, value in points:
            events.append(Event(wall_time=time.time(), step=step))
            events[-1].summary.value.add(tag=tag, simple_value=value)
    with atomically(folder / "events.out.tfevents.aclmpi") as file:
        for event in events:
            RecordWriter(file).write(event.SerializeToString())
