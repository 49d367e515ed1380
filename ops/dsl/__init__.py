"""Custom ops: a subset of Python that is interpreted and never executed. docs/custom-ops.md is its reference.

    text --parse--> Source --trace--> TracedFunction --+--definitions--> stages, for a native build
                                                       +--oracle-------> NumPy's results, with error bounds

Every refusal is an `InputError` whose details have the `line` and the `column`. Parsing and tracing are bounded, and
take about a second at most. ONNX's own code gives the shapes of `onnx.*` calls, so trace a source that `uses_onnx` only
in the sandbox.
"""
