"""The state that a form opens with, from a request. The keys are those that the pages' scripts read."""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from opforge.specs import FRAME_KEYS, is_library
from service.dashboard.op_forms import OpForm

State = dict[str, Any]


def _filled(state: State) -> State:
    return {key: value for key, value in state.items() if value not in (None, "", False, [])}


def _json(value: Any) -> str:
    """As text, since a script's own numbers would round an int64 and drop the point of 1.0."""
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def _sizes(shape: Iterable[Any]) -> list[str]:
    return ["?" if size is None else str(size) for size in shape]


def _shape(shape: Iterable[Any] | None) -> str:
    return "" if shape is None else ", ".join(_sizes(shape)) or "[]"


def _names(names: Iterable[str]) -> str:
    return ", ".join(_json(name) if name != name.strip() or {",", '"'} & set(name) else name for name in names)


def _build_options(request: Mapping[str, Any], host: str, listed: Collection[str]) -> State:
    target, verify = request.get("target", "host"), request.get("verify", True)
    target = host if target == "host" or not is_library(request.get("to")) else target
    limits = verify if isinstance(verify, dict) else {}
    state = {
        **({"target": [target]} if target in listed else {"others": target}),
        **{key: request.get(key) for key in ("name", "profile", "dump")},
        **{key: _json(request.get(key) or None) for key in ("tune", "max_dynamic_size")},
        **{key: _json(limits.get(key)) for key in ("rtol", "atol")},
        "verify": "off" if verify is False else "required" if limits.get("required") else "",
        "kernels": request.get("kernels") == "reference" and "reference",
        "weights": request.get("weights") != "auto" and request.get("weights"),
        "fallback": request.get("fallback") is False and "off",
    }
    for name, sizes in (request.get("dims") or {}).items():
        bounds = sizes if isinstance(sizes, dict) else {"min": sizes, "max": sizes}
        state |= {f"dims.{name}.{key}": _json(size) for key, size in bounds.items()}
    return state


def _operands(inputs: list[Any], form: OpForm) -> State:
    keys = [f"input.{each.name}" for each in form.inputs if not each.repeats]
    rows = range(len(inputs) - len(keys) if any(each.repeats for each in form.inputs) else 0)
    state: State = {"rows": list(rows)}
    for key, entry in zip([*keys, *(f"rows.{row}" for row in rows)], inputs, strict=False):
        if entry:
            state[f"{key}.shape"], state[f"{key}.value"] = _shape(entry.get("shape")), _json(entry.get("value"))
            state[f"{key}.dtype"] = entry.get("dtype")
    return state


def _attrs(attrs: Mapping[str, Any], form: OpForm) -> State:
    """The service fills in most ops' defaults, so those need no repeating. ONNX's and TVM code's are left as sent."""
    fields, is_completed = {each.name: each for each in form.attrs}, not (form.is_tvm_code or "onnx." in form.name)
    free = [name for name in attrs if name not in fields]
    state: State = {"free": list(range(len(free)))}
    for row, name in enumerate(free):
        state |= {f"free.{row}.name": name, f"free.{row}.value": json.dumps(attrs[name])}
    for name, field in fields.items():
        is_default = is_completed and not field.required and _json(attrs.get(name)) == _json(field.default)
        if name in attrs and not is_default:
            state[f"attrs.{name}"] = field.written(attrs[name])
    return state


def compile_draft(spec: Mapping[str, Any], form: OpForm, host: str, listed: Collection[str]) -> State:
    """`listed` are the targets that have a tick."""
    own = {key: spec.get(key) for key in ("source", "language", "entry")}
    own |= {key: _json(spec.get(key)) for key in ("opset", "outputs")} | {"as_module": spec.get("to") == "tvm"}
    fields = _operands(spec.get("inputs", []), form) | _attrs(spec.get("attrs", {}), form)
    return _filled(_build_options(spec, host, listed) | own | fields)


def _port(entry: Mapping[str, Any]) -> State:
    """Only a check tells whether the model knows the input's rank, so the shape is there whole and by axis."""
    steps, shape = entry.get("preprocess") or {}, entry.get("shape")
    return {
        "shape": _shape(shape),
        **{f"size{axis}": size for axis, size in enumerate(_sizes(shape or ()))},
        "dtype": steps.get("dtype") or entry.get("dtype"),
        "value": _json(entry.get("value")),
        **{key: steps.get(key) for key in ("layout", "reverse_channels")},
        **{key: _json(steps.get(key))[1:-1] for key in ("mean", "std")},
        "frame": _json({key: steps[key] for key in FRAME_KEYS if steps.get(key)} or None),
    }


def convert_draft(options: Mapping[str, Any], files: Mapping[str, str], host: str, listed: Collection[str]) -> State:
    """`files` has the SHA-256 of each."""
    inputs, casts, pairs = options.get("inputs", []), options.get("output_dtype"), options.get("state")
    shown = {size for entry in inputs for size in entry.get("shape") or ()}
    own = {
        "files": [{"id": sha256, "name": name, "sha256": sha256} for name, sha256 in files.items()],
        "to": options.get("to") != "check" and options.get("to"),
        "starts": _names(entry["name"] for entry in inputs),
        "ends": _names(options.get("outputs", [])),
        "output_dtype": casts if isinstance(casts, str) else _json(casts),
        "state": pairs if isinstance(pairs, str) else _json(pairs),
        "state_dims": pairs and _names(name for name in options.get("dims") or () if name not in shown),
        "opset": options.get("to") == "onnx" and _json(options.get("opset")),
        **{key: options.get(key) for key in ("format", "precision")},
        **{key: _json(goal) for key, goal in (options.get("accuracy") or {}).items()},
        **{f"input.{entry['name']}.{key}": value for entry in inputs for key, value in _port(entry).items()},
    }
    return _filled(_build_options(options, host, listed) | own)
