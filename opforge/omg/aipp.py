"""A static AIPP file as `preprocess`.

AIPP takes interleaved bytes, swaps R and B, and then gives (pixel - mean_chn - min_chn) * var_reci_chn.
"""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opforge.client.texts import read_text
from opforge.errors import InputError

CHANNELS = {"RGB888_U8": 3, "YUV400_U8": 1}
BOOLEANS = {"true": True, "True": True, "t": True, "1": True, "false": False, "False": False, "f": False, "0": False}
# Switches that must be off, and what to do in their place.
REFUSED = {
    "csc_switch": "convert the colour space before the call",
    "ax_swap_switch": "send RGB888_U8",
    "single_line_mode": "turn it off",
    "support_rotation": "rotate the image before the call",
}
PADDINGS = [f"{side}_padding_size" for side in ("left", "right", "top", "bottom")]
# Those of a switch that is off, of a fourth channel or of a chip's own layout change nothing.
FIELDS = re.compile(
    rf"""aipp_mode | input_format | related_input_(rank|name) | rbuv_swap_switch | crop | resize | padding
    | (mean|min|var_reci)_chn_[0-3] | (src_image_size|load_start_pos|crop_size|resize_output)_[wh]
    | matrix_r[0-2]c[0-2] | (in|out)put_bias_[0-2] | c?padding_value | max_src_image_size
    | {"|".join([*REFUSED, *PADDINGS])}""",
    re.X,
)
# Protobuf's text format, as far as these files use it.
TOKEN = re.compile(r"""#.*|"[^"\n]*"|'[^'\n]*'|[\w.+-]+|\S""")


class AippOp:
    """One `aipp_op` block."""

    def __init__(self, path: Path, fields: dict[str, str]) -> None:
        self._path, self._fields = path, fields
        for field in (field for field in fields if not FIELDS.fullmatch(field)):
            raise self.refusal(field, "is not supported, and may change the result; remove it")
        if (mode := fields.get("aipp_mode", "static")) != "static":
            raise self.refusal("aipp_mode", f"{mode} is not supported; use static")
        if (kind := fields.get("input_format")) not in CHANNELS:
            problem = f"{kind} is not supported" if kind else "is missing"
            raise self.refusal("input_format", f"{problem}; use {' or '.join(CHANNELS)}, and send such images")
        for field in filter(self._is_on, REFUSED):
            raise self.refusal(field, f"is not supported; {REFUSED[field]}")
        if self._is_on("padding") and any(map(self._number, PADDINGS)):
            raise self.refusal("padding", "is not supported; pad the image before the call")
        self.channels, self.name = CHANNELS[kind], fields.get("related_input_name")
        self.rank = self._number("related_input_rank")
        if self.channels == 1 and self._is_on("rbuv_swap_switch"):
            raise self.refusal("rbuv_swap_switch", "a grey image has no channels to swap; turn it off")
        each = range(self.channels)
        scales = [self._number(f"var_reci_chn_{channel}", 1) for channel in each]
        if 0 in scales:
            raise self.refusal(f"var_reci_chn_{scales.index(0)}", "0 would blank the channel; leave it out for 1")
        means = [self._number(f"mean_chn_{channel}") + self._number(f"min_chn_{channel}") for channel in each]
        self.preprocess: dict[str, Any] = {
            "dtype": "uint8",
            "layout": "NHWC",
            "reverse_channels": self._is_on("rbuv_swap_switch"),
            "mean": means if any(means) else None,
            "std": [1 / scale for scale in scales] if set(scales) != {1} else None,
        }

    def check_image(self, name: str, shape: Sequence[int | None], layout: str) -> None:
        """The image must be the model's input already, so that no crop or resize does anything."""
        sizes = dict(zip(layout.lower(), shape, strict=False))
        if len(shape) != 4 or sizes["c"] != self.channels:
            problem = f'has {self.channels} channels, which input "{name}" of {list(shape)} as {layout} does not take'
            raise self.refusal("input_format", f"{problem}; check it against --input_shape and --input_format")
        described = f'input "{name}" is {sizes["w"]} wide and {sizes["h"]} high'
        for switch, stems in (("crop", ["crop_size"]), ("resize", ["resize_output"]), ("", [])):
            if switch and not self._is_on(switch):
                continue
            if switch and None in (sizes["w"], sizes["h"]):
                problem = f'is not supported, and input "{name}" has no fixed size; {switch} the image before the call'
                raise self.refusal(switch, problem)
            for side in (side for side in "wh" if sizes[side]):
                differs = [s for s in (*stems, "src_image_size") if self._number(f"{s}_{side}") not in (0, sizes[side])]
                if switch and (differs or (switch == "crop" and self._number(f"load_start_pos_{side}"))):
                    raise self.refusal(switch, f"is not supported; {switch} the image before the call: {described}")
                if differs:
                    raise self.refusal(f"src_image_size_{side}", f"{described}; give that size")

    def _is_on(self, field: str) -> bool:
        if (text := self._fields.get(field, "false")) not in BOOLEANS:
            raise self.refusal(field, f'"{text}" is neither true nor false', "bad_aipp")
        return BOOLEANS[text]

    def _number(self, field: str, default: float = 0) -> float:
        text = self._fields.get(field, str(default))
        # Protobuf reads a whole number with a leading zero as octal.
        is_decimal = re.fullmatch(r"[-+]?(?!0\d+$)(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?[fF]?", text)
        if not (is_decimal and math.isfinite(number := float(text.rstrip("fF")))):
            raise self.refusal(field, f'"{text}" is no plain number; write it as 127.5', "bad_aipp")
        return number

    def refusal(self, field: str, problem: str, code: str = "unsupported_aipp") -> InputError:
        return InputError(code, f"{self._path}: {field}: {problem}", {"field": field})


def read_aipp(path: Path) -> list[AippOp]:
    lines = enumerate(read_text(path).split("\n"), 1)
    tokens = [(token, number) for number, line in lines for token in TOKEN.findall(line) if token[0] != "#"][::-1]

    def take(pattern: str, wanted: str = "") -> str:
        """The next token, if it fits. Without `wanted` it is optional."""
        if tokens and re.fullmatch(pattern, tokens[-1][0]):
            return tokens.pop()[0]
        if wanted:
            found = 'has "{}" at line {}'.format(*tokens[-1]) if tokens else "ends"
            raise InputError("bad_aipp", f"{path}: {found} where {wanted} should be; correct the file")
        return ""

    blocks: list[AippOp] = []
    while tokens or not blocks:
        take("aipp_op", "aipp_op")
        take(":")
        take("{", "{")
        fields: dict[str, str] = {}
        while not take("}"):
            field = take(r"[A-Za-z]\w*", "a field or }")
            take(":", f"the colon after {field}")
            if field in fields:
                raise InputError("bad_aipp", f"{path}: {field}: is given twice; keep one")
            fields[field] = take(r"""[\w.+-]+|(["']).*\1""", f"the value of {field}").strip("\"'")
            take("[,;]")
        take("[,;]")
        blocks.append(AippOp(path, fields))
    return blocks
