"""The part of an ONNX graph that turns a table's raw columns into a model's inputs."""

import contextlib
import itertools
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from aclmpi.app.serving.export.spellings import pattern
from aclmpi.config import DataConfig
from aclmpi.data.names import places_of, value_key
from aclmpi.data.table.cells import MISSING
from aclmpi.data.table.features import FARTHEST, Feature


class Columns:
    """Its `nodes` lead from `inputs` to the value named `output`, as `Table.encoded` does."""

    def __init__(self, features: list[Feature], config: DataConfig, output: str) -> None:
        self.config, self._numbers = config, itertools.count()
        self.nodes: list[Any] = []
        self.inputs = [
            helper.make_tensor_value_info(
                f.name, TensorProto.FLOAT if f.categories is None else TensorProto.STRING, ["n"]
            )
            for f in features
        ]
        parts = (self._number(f) if f.categories is None else self._categories(f) for f in features)
        axis = self._constant([1], np.int64)
        columns = [
            self._node("Unsqueeze", self._node("Cast", value, to=TensorProto.FLOAT), axis)
            for value in itertools.chain(*parts)
        ]
        self.nodes.append(helper.make_node("Concat", columns, [output], axis=1))

    def _node(self, operation: str, *inputs: str, **attributes: Any) -> str:
        name = f"columns/{next(self._numbers)}"
        self.nodes.append(helper.make_node(operation, inputs, [name], **attributes))
        return name

    def _constant(self, value: Any, kind: type = np.float64) -> str:
        return self._node("Constant", value=numpy_helper.from_array(np.array(value, kind)))

    def _number(self, feature: Feature) -> list[str]:
        node, constant = self._node, self._constant
        missing = node("IsNaN", feature.name)
        for marker in self.config.missing:
            with contextlib.suppress(ValueError):
                marked = node("Equal", feature.name, constant(float(marker), np.float32))
                missing = node("Or", missing, marked)
        value = node(
            "Sub", node("Cast", feature.name, to=TensorProto.DOUBLE), constant(feature.mean)
        )
        value = node("Cast", node("Div", value, constant(feature.std)), to=TensorProto.FLOAT)
        value = node("Clip", value, *(constant(end, np.float32) for end in (-FARTHEST, FARTHEST)))
        return [
            node("Where", missing, constant(0, np.float32), value),
            *[missing] * feature.flagged,
        ]

    def _categories(self, feature: Feature) -> list[str]:
        categories, found = feature.categories or [], []
        places, absent = places_of(categories), {*MISSING, *map(value_key, self.config.missing)}
        for place, category in enumerate(categories):
            keys = (
                [key for key, at in places.items() if at == place] if category else sorted(absent)
            )
            wanted = pattern(keys, self.config.match_case and bool(category))
            found.append(self._node("RegexFullMatch", feature.name, pattern=wanted))
        return found
