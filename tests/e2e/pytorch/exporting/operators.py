"""One program for each operator and dtype, with several samples of PyTorch's own OpInfo database side by side."""

import re
from functools import partial

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from tests.e2e.pytorch.exporting.cases import Case, Function

MAX_SAMPLES = 10
# Their results are random or undefined, or they are of families that are not mapped.
LEFT_OUT = re.compile(
    r"""(linalg\.(?!vector_norm|norm|cross|vecdot|diagonal)|special\.(?!ndtr$|xlog1py)|sparse|masked\.|signal
    |jiterator|_(?!softmax|native_batch|upsample|unsafe)|torch\.|.*(empty|rand|dropout|backward|_loss|fractional|rrelu)
    |.*(gamma|cholesky|svd|lu_|hist|quantile|hfft|sparse)|(bernoulli|cauchy|exponential|geometric|log_normal|multinomial
    |normal|uniform|lu|qr|geqrf|ormqr|pinverse|pca_lowrank|triangular_solve|matrix_exp|logdet|i0|nextafter|frexp|gcd
    |lcm|chalf|cdouble|cfloat|bfloat16|resize_as_|hash_tensor|item|equal|allclose|corrcoef|cov|gradient|erfinv|kron|mode
    |block_diag|cartesian_prod|combinations|nanmedian|nonzero_static|renorm|resize_|sum_to_size|broadcast_shapes)$
    |.*(cross_entropy|kl_div|trap|unique|pdist|unsafe_masked|as_strided_copy|embedding))""",
    re.VERBOSE,
)
# Among equal values, as integers often are, PyTorch promises no order.
ORDERING = ("argsort", "sort", "topk", "kthvalue", "median")


def cases():
    for op in (each for each in op_db if not LEFT_OUT.match(each.name)):
        name = f"{op.name}.{op.variant_test_name}".rstrip(".")
        for dtype in (each for each in (torch.float32, torch.int32, torch.bool) if each in op.supported_dtypes("cpu")):
            if dtype == torch.float32 or (op.name not in ORDERING and (dtype == torch.int32 or len(name) < 8)):
                label = f"{name}-{str(dtype).removeprefix('torch.')}"
                yield label, partial(_case, op, dtype), dtype == torch.float32


def _case(op, dtype):
    samples = [each for each in op.sample_inputs("cpu", dtype) if _is_plain(each) and not _is_refused(op, each)]
    most = MAX_SAMPLES if dtype == torch.float32 else 3
    chosen = [samples[at * len(samples) // most] for at in range(most)] if len(samples) > most else samples
    calls = [tree_flatten((each.input, each.args, each.kwargs)) for each in chosen]

    def run(_, *tensors):
        given, results = iter(tensors), []
        for leaves, tree in calls:
            x, args, kwargs = tree_unflatten([next(given) if torch.is_tensor(x) else x for x in leaves], tree)
            results += tree_leaves(op.op(x, *args, **kwargs))
        return [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in results]

    return Case(Function(run), tuple(x.contiguous() for leaves, _ in calls for x in leaves if torch.is_tensor(x)))


def _is_plain(sample):
    tensors = filter(torch.is_tensor, tree_leaves((sample.input, sample.args, sample.kwargs)))
    return all(x.layout == torch.strided and not x.is_complex() and 0 < x.numel() < 50_000 for x in tensors)


def _is_refused(op, sample):
    """For training, or for antialiasing with aligned corners."""
    flags = [sample.kwargs.get(name) for name in ("training", "dropout_p")]
    flags.append(op.name.endswith("instance_norm") and sample.kwargs.get("running_mean") is not None)
    return any(flags) or (
        op.name.endswith("_aa") and (sample.kwargs.get("align_corners") or "scales_h" in sample.kwargs)
    )
