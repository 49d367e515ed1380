"""What QDQ fusion knows of a graph's integers as it goes."""

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from opforge.graph import Graph, Tensor
from opforge.plugin import Registry
from ops.passes.graph_editor import GraphEditor
from ops.passes.quantization.grids import BYTES, Quantized


class IntegerEditor(GraphEditor):
    """`activations` is the dtype that the target multiplies int8 weights by. If it is a byte, all are stored as it."""

    def __init__(self, graph: Graph, registry: Registry, activations: str, sums_in_16_bits: bool) -> None:
        super().__init__(graph, registry)
        self.activations, self.sums_in_16_bits = activations, sums_in_16_bits
        self.quantized: dict[Tensor, Quantized] = {}
        self._converted: dict[tuple[Tensor, str], Tensor] = {}
        self._mirrored: dict[Tensor, Tensor] = {}

    def in_dtype(self, x: Tensor, dtype: str) -> Tensor:
        """From one type of byte to the other, every value moves by 128."""
        if (known := self._converted.get((x, dtype))) or x.dtype == dtype:
            return known or x
        top_bit = np.array(-128).astype(x.dtype)
        if x.value is not None:
            return Tensor.constant(x.name, np.asarray(x.value ^ top_bit if dtype in BYTES else x.value).astype(dtype))
        moved = self.op("BitwiseXor", x, top_bit) if dtype in BYTES else x
        self._converted[x, dtype] = self.op("Cast", moved, to=np_dtype_to_tensor_dtype(np.dtype(dtype)))
        return self._converted[x, dtype]

    def mirrored(self, x: Tensor) -> Tensor:
        """255 less each uint8."""
        if x.value is not None:
            return Tensor.constant(x.name, np.asarray(~x.value))
        if x not in self._mirrored:
            self._mirrored[x] = self.op("BitwiseXor", x, np.array(255, "uint8"))
        return self._mirrored[x]

    def standing_for(self, result: Tensor, integers: Tensor) -> Tensor:
        """A quantiser's result as the model has it, which is dead code if only quantised ops read it."""
        self._converted[result, integers.dtype] = integers
        return self.op("Identity", self.in_dtype(integers, result.dtype))
