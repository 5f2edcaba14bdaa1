"""A builder of ONNX graphs, to which the exporters add one node at a time."""

import json
from typing import Any

import numpy as np

from dpoly import __version__
from dpoly.errors import DpolyError, require
from dpoly.files import Location, write_file

# The most bytes of weights in one file: protobuf's limit of 2 GiB, less 16 MiB for the rest of the graph.
ONNX_BYTES = 2**31 - 2**24


class Graph:
    """An ONNX graph under construction. Calling it adds a node, and returns the name of the node's output.

    Tensors are referred to by their names. An array or a number among a node's inputs becomes a constant, and
    floating-point constants are converted to `dtype`, the precision in which the graph computes.
    """

    def __init__(self, dtype: str) -> None:
        self._onnx = require("onnx", "onnx")
        if np.dtype(dtype) not in (np.float32, np.float64):
            raise DpolyError(f"dtype must be 'float32' or 'float64', not {dtype!r}.")
        self.dtype, self.opset = np.dtype(dtype), 13
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []

    def check_size(self, weights: float) -> None:
        """Refuse a network with this number of weights if it would not fit in an ONNX file."""
        if (size := weights * self.dtype.itemsize) > ONNX_BYTES:
            raise DpolyError(f"The network has {size / 1e9:.1f} GB of weights, and an ONNX file holds 2 GB.")

    def input(self, name: str, dtype: Any, width: int | str) -> str:
        """Declare an input of shape (rows, width), and return its name. A string `width` names a variable size."""
        self._inputs.append(
            self._onnx.helper.make_tensor_value_info(name, self._type(dtype), ["rows", width])
        )
        return name

    def output(self, value: str, name: str, dtype: Any, *row_shape: int) -> None:
        """Declare the tensor `value` as an output called `name`, of shape (rows, *row_shape).

        If an input already has that name, underscores are appended to the output's name.
        """
        while name in (each.name for each in self._inputs):
            name += "_"
        for names in (each for node in self._nodes for each in (node.input, node.output)):
            names[:] = [name if each == value else each for each in names]
        self._outputs.append(
            self._onnx.helper.make_tensor_value_info(name, self._type(dtype), ["rows", *row_shape])
        )

    def tensor(self, values: Any, dtype: Any = None, name: str | None = None) -> Any:
        values = np.asarray(values)
        values = values.astype(dtype or (self.dtype if values.dtype.kind == "f" else values.dtype))
        return self._onnx.numpy_helper.from_array(values, name)

    def constant(self, values: Any, dtype: Any = None) -> str:
        self._constants.append(self.tensor(values, dtype, f"dpoly/constant{len(self._constants)}"))
        return self._constants[-1].name

    def __call__(self, operation: str, *inputs: Any, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        output = f"dpoly/value{len(self._nodes)}"
        self._nodes.append(self._onnx.helper.make_node(operation, names, [output], **attributes))
        return output

    def cast(self, value: str, dtype: Any) -> str:
        return self("Cast", value, to=self._type(dtype))

    def concat(self, values: list[str]) -> str:
        return values[0] if len(values) == 1 else self("Concat", *values, axis=1)

    def look_up(self, value: str, numbers: dict[Any, int], default: int) -> str:
        """Add a node that maps each string or integer in `value` through `numbers`, or to `default` if it is absent."""
        keys = {"keys_strings" if isinstance(next(iter(numbers)), str) else "keys_int64s": list(numbers)}
        return self(
            "LabelEncoder",
            value,
            domain="ai.onnx.ml",
            default_int64=default,
            values_int64s=list(numbers.values()),
            **keys,
        )

    def several(self, operation: str, count: int, *inputs: Any, **attributes: Any) -> list[str]:
        """Add a node that has `count` outputs, and return their names."""
        first = self(operation, *inputs, **attributes)
        self._nodes[-1].output.extend(f"{first}.{i}" for i in range(1, count))
        return list(self._nodes[-1].output)

    def signature(self) -> dict[str, list[dict[str, str]]]:
        """Return the name and the type of each of the graph's inputs and outputs."""

        def described(value: Any) -> dict[str, str]:
            kind = self._onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            return {"name": value.name, "type": "string" if kind.kind == "O" else kind.name}

        return {"inputs": list(map(described, self._inputs)), "outputs": list(map(described, self._outputs))}

    def save(self, path: Location, metadata: dict[str, Any], overwrite: bool) -> None:
        """Write the graph as an ONNX file. Each value of `metadata` is stored as JSON in the file's metadata."""
        helper, versions = self._onnx.helper, {"": self.opset, "ai.onnx.ml": 3, "com.microsoft": 1}
        domains = sorted({node.domain for node in self._nodes})
        model = helper.make_model(
            helper.make_graph(
                self._nodes, "polynomial network", self._inputs, self._outputs, self._constants
            ),
            opset_imports=[helper.make_opsetid(domain, versions[domain]) for domain in domains],
            ir_version=9 if self.opset > 18 else 8,
            producer_name="dpoly",
            producer_version=__version__,
        )
        helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
        write_file(path, model.SerializeToString(), overwrite)

    def _type(self, dtype: Any) -> int:
        return self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
