"""Run a small model through the compiler's passes, up to one of them."""

import tempfile
from pathlib import Path

from opforge.specs import BuildOptions, ConvertOptions, Limits
from tests.support.building import parse_model
from workers.compiler.compilation import Compilation
from workers.compiler.pass_manager import run_passes
from workers.compiler.passes import PASSES
from workers.converters.common.uploads import unpack
from workers.converters.conversion import read_model


def as_read(forge, proto):
    """The model as a build has it."""
    scratch = Path(tempfile.mkdtemp(dir=forge.root))
    (scratch / "net.onnx").write_bytes(proto.SerializeToString())
    uploads = unpack(scratch, ["net.onnx"], scratch, Limits())
    return read_model(uploads, ConvertOptions(), forge.builder.registry, Limits())[1]


def compiled_to(forge, last, text, target="x86-64-v3", kernels="tuned", **weights):
    """The compilation after the pass of this name. The verifier runs after each."""
    builder, options = forge.builder, BuildOptions(name="net", target=target, kernels=kernels)
    model, scratch = as_read(forge, parse_model(text, **weights)), Path(tempfile.mkdtemp(dir=forge.root))
    compilation = Compilation(
        model, options, builder.registry, builder.limits, scratch, builder.zig_cache, verifies=True
    )
    run_passes(PASSES[: [each.name for each in PASSES].index(last) + 1], compilation)
    return compilation


def module_after(forge, last, text, **options):
    (part,) = compiled_to(forge, last, text, **options).parts
    return part.module


def names(stages):
    return [stage.node for stage in stages]


def last_stage(module, node):
    return [stage for stage in module.stages if stage.node == node][-1]
