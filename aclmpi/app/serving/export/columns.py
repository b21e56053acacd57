"""The part of an ONNX graph that turns a table's raw columns into a model's inputs."""

from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from aclmpi.app.serving.export.spellings import spellings_pattern
from aclmpi.config import DataConfig
from aclmpi.data.names import places_of, value_key
from aclmpi.data.table.cells import MISSING
from aclmpi.data.table.features import FARTHEST, Feature


class ColumnGraph:
    """The `nodes` that encode rows as the table source does, from one of `inputs` for each column.

    ONNX refers to a value by its name, so each private method takes and returns such names.
    """

    def __init__(self, features: list[Feature], config: DataConfig, *, output_name: str) -> None:
        """Build the nodes that lead to the value `output_name`, of shape (rows, model inputs)."""
        self._config = config
        self.inputs = [_declare_input(feature) for feature in features]
        self.nodes: list[NodeProto] = []

        column_axis = self._add_constant([1], np.int64)
        columns = []
        for feature in features:
            for value in self._encode(feature):
                as_float = self._add_node("Cast", value, to=TensorProto.FLOAT)
                columns.append(self._add_node("Unsqueeze", as_float, column_axis))
        self.nodes.append(helper.make_node("Concat", columns, [output_name], axis=1))

    def _add_node(self, operation: str, *inputs: str, **attributes: Any) -> str:
        name = f"columns/{len(self.nodes)}"
        self.nodes.append(helper.make_node(operation, inputs, [name], **attributes))
        return name

    def _add_constant(self, value: Any, dtype: type) -> str:
        return self._add_node("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def _encode(self, feature: Feature) -> list[str]:
        """Return the model inputs that one column becomes."""
        if feature.categories is not None:
            return self._one_hot(feature.name, feature.categories)

        is_missing = self._is_missing(feature.name)
        standardised = self._standardise(feature)
        zero = self._add_constant(0, np.float32)
        value = self._add_node("Where", is_missing, zero, standardised)
        return [value, is_missing] if feature.flagged else [value]

    def _is_missing(self, column: str) -> str:
        """Return whether each number is NaN, or one of the codes in `data.missing`."""
        is_missing = self._add_node("IsNaN", column)
        for marker in self._config.missing:
            try:
                code = float(marker)
            except ValueError:  # a word, which an input of numbers cannot hold
                continue
            is_code = self._add_node("Equal", column, self._add_constant(code, np.float32))
            is_missing = self._add_node("Or", is_missing, is_code)
        return is_missing

    def _standardise(self, feature: Feature) -> str:
        """Return (x - mean) / std, computed in double precision and then clipped."""
        value = self._add_node("Cast", feature.name, to=TensorProto.DOUBLE)
        value = self._add_node("Sub", value, self._add_constant(feature.mean, np.float64))
        value = self._add_node("Div", value, self._add_constant(feature.std, np.float64))
        value = self._add_node("Cast", value, to=TensorProto.FLOAT)
        lowest = self._add_constant(-FARTHEST, np.float32)
        highest = self._add_constant(FARTHEST, np.float32)
        return self._add_node("Clip", value, lowest, highest)

    def _one_hot(self, column: str, categories: list[str]) -> list[str]:
        """Return, for each category, whether each text is one of its spellings."""
        place_of_key = places_of(categories)
        matches = []
        for place, category in enumerate(categories):
            if category:
                keys = [key for key, its_place in place_of_key.items() if its_place == place]
                pattern = spellings_pattern(keys, match_case=self._config.match_case)
            else:  # the blank category stands for a missing value
                markers = {*MISSING, *map(value_key, self._config.missing)}
                pattern = spellings_pattern(sorted(markers), match_case=False)
            matches.append(self._add_node("RegexFullMatch", column, pattern=pattern))
        return matches


def _declare_input(feature: Feature) -> ValueInfoProto:
    """Return the graph input of one column: a number or a text for each of n rows."""
    element_type = TensorProto.FLOAT if feature.categories is None else TensorProto.STRING
    return helper.make_tensor_value_info(feature.name, element_type, ["n"])
