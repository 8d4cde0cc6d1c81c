"""Writes an ONNX graph node by node. Weights go straight to a file beside it, so few are ever in memory."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

type Value = str
"""The name of a tensor in the graph."""

_CONTRIB_OPERATORS = {"DynamicQuantizeMatMul", "FastGelu", "FusedMatMul", "MatMulIntegerToFloat"}
"""ONNX Runtime's own fused operators."""
_PAGE_BYTES = 4096


class OnnxGraphBuilder:
    """Call it with an operator's name and inputs to add a node. An input is a `Value`, or else a constant."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._weights_path = path.with_suffix(".weights")
        self._weights_path.unlink(missing_ok=True)
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []
        self._inputs: list[ValueInfoProto] = []

    def __call__(self, operator: str, *inputs: Value | ArrayLike, **attributes: Any) -> Value:
        return self.add_node(operator, *inputs, outputs=(0,), **attributes)[0]

    def add_input(self, name: str, dtype: type[np.generic], shape: list[int]) -> Value:
        self._inputs.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        )
        return name

    def add_node(
        self, operator: str, *inputs: Value | ArrayLike, outputs: tuple[int, ...], **attributes: Any
    ) -> list[Value]:
        """Add a node, and return its outputs at the indexes `outputs`."""
        name = f"{operator}_{len(self._nodes)}"
        output_names = [f"{name}_{index}" if index in outputs else "" for index in range(max(outputs) + 1)]
        input_names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        domain = "com.microsoft" if operator in _CONTRIB_OPERATORS else ""
        self._nodes.append(helper.make_node(operator, input_names, output_names, name, domain=domain, **attributes))
        return [output_names[index] for index in outputs]

    def add_external_constant(self, chunks: Iterable[NDArray[Any]]) -> Value:
        """Add the concatenation of `chunks` along their first axis, page-aligned so that the runtime can map it."""
        row_count = 0
        with self._weights_path.open("ab") as file:
            file.write(bytes(-file.tell() % _PAGE_BYTES))
            offset = file.tell()
            for chunk in chunks:
                file.write(chunk.tobytes())
                row_count += len(chunk)
            location = {"location": self._weights_path.name, "offset": offset, "length": file.tell() - offset}
        tensor = TensorProto(
            name=f"constant_{len(self._constants)}",
            data_type=helper.np_dtype_to_tensor_dtype(chunk.dtype),
            dims=(row_count, *chunk.shape[1:]),
            data_location=TensorProto.EXTERNAL,
        )
        for key, value in location.items():
            tensor.external_data.add(key=key, value=str(value))
        self._constants.append(tensor)
        return tensor.name

    def save(self, *outputs: Value) -> None:
        """Write the graph, with `outputs` as its results."""
        results = [helper.make_tensor_value_info(output, TensorProto.FLOAT, None) for output in outputs]
        graph = helper.make_graph(self._nodes, self._path.stem, self._inputs, results, self._constants)
        versions = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        self._path.write_bytes(helper.make_model(graph, opset_imports=versions, ir_version=11).SerializeToString())

    def _add_constant(self, values: ArrayLike) -> Value:
        array = np.asarray(values)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        if array.nbytes >= _PAGE_BYTES:
            return self.add_external_constant([array])
        self._constants.append(numpy_helper.from_array(array, f"constant_{len(self._constants)}"))
        return self._constants[-1].name
