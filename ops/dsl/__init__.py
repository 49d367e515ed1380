"""Custom ops: a subset of Python that is interpreted and never executed. docs/custom-ops.md is its reference.

    text --parse--> Source --trace--> Program --+--add_calls--> calls, for a native build
                                                +--evaluate---> NumPy's results, as the oracle

- `source.parse(text, label="source")` gives a `Source`: its `digest`, its `functions`, and the last of them as `op`. A
  `Function` has a `name`, a `doc`, `inputs`, typed `attrs`, and the `mappings` of its `@maps` decorators. It checks a
  request's attrs with `complete`, and says what `GET /ops` lists with `describe`.
- `tracing.trace(function, inputs, attrs, registry, limits)` runs a function on `opforge.graph.Tensor`s, of which those
  with a `value` are constants. It gives a `Program`, which program.py describes.
- `native.add_calls(program, inputs, lowering, names)` appends the calls that compute it to a `Lowering`, and gives its
  outputs.
- `oracle.evaluate(program, arrays)` gives its outputs by NumPy, from an array for each of `program.inputs`.
  `oracle.estimate` gives each with the distance that rounding may put a right result from it.

Every refusal is an `InputError` whose details have the `line` and the `column`. Parsing and tracing are bounded, and
take about a second at most. ONNX's own code gives the shapes of `onnx.*` calls, so trace a source that `uses_onnx` only
in the sandbox.
"""
