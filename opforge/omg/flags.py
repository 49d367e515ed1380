"""Which flags are honoured, which change nothing here, and which are refused."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from opforge.errors import InputError, invalid, nearest

MODEL_FLAGS = """model weight framework input_shape input_format out_nodes output_type insert_op_conf plugin_path mode
check_report input_fp16_nodes input_shape_range dynamic_batch_size dynamic_image_size dynamic_dims""".split()  # noqa: SIM905
# The last three are our own.
HONOURED = [*MODEL_FLAGS, "output", "singleop", "target", "name", "timeout"]
SWITCHES = ("force", "help", "h")
CHIPS = ("ddk_version", "soc_version")
# The old `--target` names a class of Huawei's chips.
CHIP_CLASSES = ("mini", "tiny", "lite")
# They steer the speed, the memory or the logs of an Ascend chip and its compiler.
WITHOUT_EFFECT = """ac_parallel_enable aicore_num atomic_clean_policy auto_tune_mode buffer_optimize core_type debug_dir
deterministic device_id disable_reuse_memory display_model_info enable_attr_compression enable_scope_fusion_passes
enable_single_stream enable_small_channel fusion_switch_file l2_optimize log mdl_bank_path oo_level op_bank_path
op_compiler_cache_dir op_compiler_cache_mode op_debug_config op_debug_level op_select_implmode optypelist_for_implmode
status_check tiling_schedule_optimize virtual_type""".split()  # noqa: SIM905

_PRECISION = "a model is computed in its own dtypes"
_WEIGHTS = "weights are neither compressed nor quantised; convert a quantised model"
_LAYOUT = "inputs and outputs keep the model's layout"
# The values that ask for what we do anyway, as a pattern, and why any other is refused.
LIMITED = {
    "precision_mode": ("must_keep_origin_dtype|force_fp32|allow_fp32_to_fp16", _PRECISION),
    "precision_mode_v2": ("origin", _PRECISION),
    "allow_hf32": ("false", _PRECISION),
    "enable_compress_weight": ("false", _WEIGHTS),
    "sparsity": ("0", _WEIGHTS),
    "external_weight": ("0", "the weights are inside the library"),
    "encrypt_mode": ("-1", "a bundle is not encrypted"),
    "save_original_model": ("false", "a bundle does not hold its source model"),
    "shape_generalized_build_mode": ("shape_precise", "say which sizes may change, with --input_shape_range"),
    "net_format": ("nd", _LAYOUT),
    "op_name_map": ("", "map a node type with a @maps file in --plugin_path"),
    **dict.fromkeys(("host_env_os", "host_env_cpu"), ("", "choose the machine with --target")),
    **dict.fromkeys(("is_input_adjust_hw_layout", "is_output_adjust_hw_layout"), ("false(,false)*", _LAYOUT)),
    "is_output_fp16": ("false(,false)*", "use --output_type=FP16"),
    **dict.fromkeys(("op_precision_mode", "modify_mixlist", "keep_dtype", "customize_dtypes"), ("", _PRECISION)),
    **dict.fromkeys(("cal_conf", "compress_weight_conf", "compression_optimize_conf"), ("", _WEIGHTS)),
}


@dataclass(frozen=True)
class Flags:
    """`values` has those that are honoured. The lists have names, as in `--log`."""

    values: dict[str, str]
    chips: list[str]
    ignored: list[str]


def parse(words: Sequence[str]) -> Flags:
    """As in ATC, one dash will do, an empty value is none, and a flag's last value counts."""
    given: dict[str, str] = {}
    chips, pending = [], list(reversed(words))
    while pending:
        word = pending.pop()
        if not (found := re.fullmatch(r"--?([A-Za-z][\w-]*)(?:=(.*))?", word, re.S)):
            if word.strip():
                problem = f'"{word}" belongs to no flag; write --flag=value, with the value in quotes'
                raise InputError("bad_flag", problem)
            continue
        name, value = found[1].replace("-", "_"), found[2]
        _require_known(name)
        if value is None and name not in SWITCHES:
            if not pending or pending[-1].startswith("--"):
                raise invalid("bad_flag", f"--{name}", "has no value; give it one")
            value = pending.pop()
        value = "true" if value is None else value.strip()
        if name in CHIPS or (name == "target" and value in CHIP_CLASSES):
            chips.append(f"--{name}")
        else:
            given[name] = value
    given = {name: value for name, value in given.items() if value and (name not in SWITCHES or value == "true")}
    for name, (allowed, cause) in LIMITED.items():
        if name in given and not re.fullmatch(allowed, given[name], re.I):
            raise invalid("unsupported_flag", f"--{name}", f'"{given[name]}" is not supported: {cause}')
    ignored = [f"--{name}" for name in given if name in WITHOUT_EFFECT]
    return Flags({name: value for name, value in given.items() if name in (*HONOURED, *SWITCHES)}, chips, ignored)


def items_of(value: str) -> list[str]:
    # A script that quotes a variable twice leaves the quotes in.
    return [item.strip() for item in value.strip("\"'").split(";") if item.strip()]


def _require_known(name: str) -> None:
    if name not in (*HONOURED, *SWITCHES, *CHIPS, *WITHOUT_EFFECT, *LIMITED):
        guess = "".join(f", or use --{each}" for each in nearest(name, HONOURED)[:1])
        raise invalid("unsupported_flag", f"--{name}", f"is not supported, and may change the result; remove it{guess}")
