"""Generated op specs, built and then run against NumPy."""

from contextlib import suppress

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from pydantic import ValidationError

from opforge import InputError, OpSpec
from opforge.specs import Limits
from ops.plugins import load_registry
from ops.requests import canonical_op_spec, op_graph
from tests.e2e.production.generating import WIDER, examples
from tests.e2e.production.op_specs import CALLS, spoilt_specs, valid_specs
from tests.support.building import HOST, assert_identical, ulps, values
from workers.verification.comparison import has_floats


def test_every_op_with_a_reference_is_generated():
    assert CALLS.keys() == {name for name, each in load_registry().definitions.items() if each.reference}


@examples(60)
@given(spec=st.sampled_from(sorted(CALLS)).flatmap(valid_specs), seed=st.integers(0, 99))
def test_a_valid_spec_builds_and_agrees_with_numpy(forge, spec, seed):
    built, definition = forge.spec(**spec), load_registry().definition(spec["op"])
    assert built.manifest.verification.status == "passed"

    # On other data than the build's own check draws.
    arrays = [
        np.array(each["value"], each["dtype"]) if "value" in each else values(each["shape"], each["dtype"], seed + n)
        for n, each in enumerate(spec["inputs"])
    ]
    got = built(*(array for array, each in zip(arrays, spec["inputs"], strict=True) if "value" not in each))
    attrs = built.manifest.request["attrs"]
    arrays = [each.astype("float32") if each.dtype == bfloat16 else each for each in arrays]
    with np.errstate(all="ignore"):
        exact = np.asarray(definition.reference(*arrays, **attrs)).reshape(got.shape)
        if not has_floats(got) or not definition.ulps:
            assert_identical(got, exact.astype(got.dtype))
            return
        close = ulps(got, exact.astype("float64")) <= definition.ulps
        if definition.magnitude:
            steps = definition.ulps * np.finfo(np.result_type(got.dtype, "float32")).eps
            close |= np.abs(got - exact) <= steps * definition.magnitude(*arrays, **attrs)
    assert close.all()


@examples(400)
@given(spec=spoilt_specs())
def test_a_spoilt_spec_is_refused_as_bad_input_or_is_valid(forge, spec):
    registry = load_registry()
    with suppress(ValidationError, InputError):
        canonical = canonical_op_spec(OpSpec.model_validate(spec), registry, HOST)
        op_graph(canonical, registry, Limits(max_tensor_bytes=2**22))
        # What is stored in a job must mean the same when a worker reads it.
        stored = OpSpec.model_validate_json(canonical.model_dump_json())
        assert canonical_op_spec(stored, registry, HOST).model_dump_json() == canonical.model_dump_json()
        if WIDER:
            assert forge.spec(**spec).manifest.verification.status == "passed"
