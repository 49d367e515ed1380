"""Which of a run's random numbers a node gets. A library and its oracle must agree on that, and on nothing else."""

import zlib

import onnx

from workers.graph.model import attributes


def stream_of(node: onnx.NodeProto, use: int = 0) -> int:
    """A node that is unrolled has a `use` for each pass."""
    return zlib.crc32(f"{node.output[0]} {attributes(node).get('seed')} {use}".encode())
