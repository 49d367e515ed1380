"""Find a Paddle model's files among the uploads, and read them."""

import posixpath
import re

from opforge.plugin import Format
from opforge.specs import ConvertOptions
from workers.converters.common.source import SourceModel, mapped_types
from workers.converters.common.uploads import Uploads
from workers.converters.paddle import pdmodel, pir
from workers.converters.paddle.program import PaddleProgram, source_model
from workers.converters.paddle.spellings import SPELLINGS
from workers.converters.paddle.weights import read_combined, read_separate
from workers.graph.refusals import bad_file, damaged
from workers.registry import registry

JSON_START = rb'(\xef\xbb\xbf)?\s*\{\s*"(base_code|program)"'
# The first block, whose number is 0 and whose parent is -1.
PROTOBUF_START = rb"\n.{1,5}\x08\x00\x10\xff{9}\x01"
EXPORT = "export a model for inference with paddle.jit.save or paddle.static.save_inference_model"

# Bookkeeping, and hints on where and how to run an op, none of which changes a float result.
IGNORED = """
    op_role op_role_var op_namescope op_callstack op_device struct_name name place place_type force_cpu stop_gradient
    use_cudnn use_gpudnn use_mkldnn use_onednn mkldnn_data_type onednn_data_type use_addto exhaustive_search is_test
    workspace_size_MB use_quantizer force_fp32_output fuse_alpha fuse_beta fuse_brelu_threshold
    Scale_in Scale_in_eltwise Scale_out Scale_weights Scale_x Scale_y scale_out scale_x scale_y
    with_quant_attr skip_quant quantization_type activation_bits weight_bits bit_length
    skip_eager_deletion_vars inplace origin_id chunk_id
"""


def read(uploads: Uploads, options: ConvertOptions) -> SourceModel:
    file = _model_file(uploads)
    is_json = file.lower().endswith(".json") or re.match(JSON_START, uploads.head(file))
    mapped = mapped_types(options, "paddle")
    spellings = {kind: spelling for kind, spelling in SPELLINGS.items() if kind not in mapped}
    program = (pir if is_json else pdmodel).read_program(uploads.path(file).read_bytes(), file, spellings)
    _check_ports(file, program)
    weights_file = _weights_file(uploads, file) if program.parameters else None
    weights = read_combined(uploads, weights_file, program) if weights_file else read_separate(uploads, file, program)
    return source_model(file, program, weights)


def _model_file(uploads: Uploads) -> str:
    """Other JSON files often lie beside a model, and some exports have both a .pdmodel and a .json."""
    jsons = uploads.ending(".json")
    programs = [name for name in jsons if re.match(JSON_START, uploads.head(name))]
    found = uploads.ending(".pdmodel", "__model__") or programs or _called(uploads, "model") or jsons
    if found:
        return Uploads({name: uploads.paths[name] for name in found}).lone("the model", "")
    if uploads.ending(".pdiparams", "__params__"):
        return uploads.required("the model", ".pdmodel", ".json")
    return uploads.lone("the model", ".pdmodel", ".json")


def _weights_file(uploads: Uploads, model_file: str) -> str | None:
    found = uploads.optional("the weights", ".pdiparams", "__params__") or next(iter(_called(uploads, "params")), None)
    if found is None and (checkpoints := uploads.ending(".pdparams")):
        raise bad_file(checkpoints[0], f'is a training checkpoint, not the weights of "{model_file}"; {EXPORT}')
    return found


def _called(uploads: Uploads, name: str) -> list[str]:
    return [each for each in uploads.paths if posixpath.basename(each) == name]


def _check_ports(file: str, program: PaddleProgram) -> None:
    if not program.ops:
        raise damaged(file, "holds no ops")
    if not program.outputs:
        raise bad_file(file, f"has no outputs, like a program saved in training; {EXPORT}")
    for name in program.inputs:
        if name not in program.tensors or program.tensors[name].dtype is None:
            raise bad_file(file, f'has the input "{name}", which is no tensor of real numbers; export it without')


registry.add(
    Format(
        "paddle",
        "Paddle inference models: a .pdmodel or the .json of Paddle 3, with its .pdiparams",
        (".pdmodel", ".pdiparams", "__model__", "__params__"),
        read,
        weak_endings=(".json",),
        signature=rb"%b|%b" % (JSON_START, PROTOBUF_START),
        ignores=frozenset(IGNORED.split()),
    )
)
