"""Tracing a client's model with its preprocessing, and checking the file against it."""

import contextlib
import io
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.app.serving.models import Models
from aclmpi.app.serving.predict import client_model
from aclmpi.data.table.features import Feature
from aclmpi.errors import InputError, needs_extra
from aclmpi.methods.registry import answering
from aclmpi.models.assignment import channels_last
from aclmpi.plugins import brief
from aclmpi.seeding import stream
from aclmpi.storage.files import write_bytes

OPSET = 20  # the first with RegexFullMatch
TOLERANCE = 1e-3


class _Whole(nn.Module):
    """From examples as a source gives them, or as a table's are encoded, to the output."""

    def __init__(self, models: Models, client: str, method: str) -> None:
        super().__init__()
        self.encoding, self.task = models.encoding, models.task
        self.channels_last = channels_last(models.run.config)
        self.model = client_model(models, client, method)
        self.backbone = models.backbone and models.backbone.network

    def forward(self, x: Tensor) -> Tensor:
        stored = self.encoding.raw_shape
        if list(x.shape[1:]) != stored:  # arrays may lack the channels, or have them first
            x = x[..., None] if x.ndim == 3 else x.permute(0, 2, 3, 1)
        if self.backbone:
            x = nn.functional.normalize(self.backbone(x), dim=1)
        outputs = self.model.outputs(self.encoding.prepare(x, None, self.channels_last))
        return self.task.export_output(outputs)


def export(models: Models, path: Path, client: str, method: str | None) -> str:
    """Returns a description of the file."""
    run, encoding, method = models.run, models.encoding, answering(models.run, method)
    if path.suffix.lower() != ".onnx" or (path.is_file() and path.stat().st_size):
        raise InputError(f"{path} exists, or does not end in .onnx. Choose another name.")
    if run.config.data.text or run.config.data.source == "sent140":
        what = f"column '{run.config.data.text}'" if run.config.data.text else "sent140"
        raise InputError(
            f"Cannot export a model of text ({what}): ONNX has no way to cut it into the same "
            "tokens. Use 'aclmpi predict', or train without data.text."
        )
    with needs_extra("onnx", "aclmpi export"):
        import onnx
        import onnxruntime
        import onnxscript  # noqa: F401 (torch's exporter needs it)

        from aclmpi.app.serving.export.columns import Columns

    output = models.task.export_name
    features = [Feature(**stored) for stored in encoding.reader.get("features", [])]
    if output in (feature.name for feature in features):
        raise InputError(f"Cannot export: the column '{output}' has the output's name. Rename it.")
    whole, shape = _Whole(models, client, method).eval(), encoding.reader.get("given_shape")
    noise = stream(0, "export").standard_normal((5, *(shape or encoding.raw_shape)), np.float32)
    scale = np.mean(encoding.std), np.mean(encoding.mean)
    if models.backbone:
        black, white = models.backbone.stored["levels"]
        scale = (white - black) / 6, (white + black) / 2
    x = torch.from_numpy(noise) * float(scale[0]) + float(scale[1])
    with torch.no_grad():
        expected = whole(x).numpy()
    try:
        proto = _traced(whole, x[:3], output)
        session = onnxruntime.InferenceSession(proto.SerializeToString())
        found = np.concatenate([session.run(None, {"x": part.numpy()})[0] for part in x.split(4)])
        if not np.allclose(found, expected, TOLERANCE, TOLERANCE):
            raise ValueError("onnxruntime gives other answers than PyTorch")
    except Exception as error:
        name = run.config.model.backbone or models.architecture(method, client).name
        raise InputError(
            f"Cannot export the model {name} ({brief(error.__cause__ or error)}). It must not "
            "branch on its inputs' values, and may use only operations that ONNX has."
        ) from None
    if features:
        proto = onnx.compose.add_prefix(proto, "model/", rename_outputs=False)
        columns, graph = Columns(features, run.config.data, "model/x"), proto.graph
        nodes = [*columns.nodes, *graph.node]
        del graph.node[:], graph.input[:]
        graph.node.extend(nodes)
        graph.input.extend(columns.inputs)
    about = {"client": models.find(client) or client, "method": method}
    about |= models.task.export_metadata()
    onnx.helper.set_model_props(proto, about)
    write_bytes(path, proto.SerializeToString())
    count = len(proto.graph.input)
    return f"Saved {path}, with {count} input{'s' * (count > 1)} and the output '{output}'."


def _traced(whole: nn.Module, x: Tensor, output: str) -> Any:
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                whole,
                (x,),
                input_names=["x"],
                output_names=[output],
                dynamic_shapes=({0: "n"},),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    finally:
        logging.disable(logging.NOTSET)
    assert program
    proto = program.model_proto
    graph = proto.graph
    # These hold stack traces, with the paths of this machine.
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        del part.metadata_props[:]
    return proto
