"""A static AIPP file as `preprocess`.

AIPP swaps R and B or U and V, crops, converts colours, resizes, gives (pixel - mean_chn - min_chn) * var_reci_chn,
and pads that.
"""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opforge.client.texts import read_text
from opforge.errors import InputError

PLANES = "YUV420SP_U8"
CHANNELS = {PLANES: 3, "RGB888_U8": 3, "YUV400_U8": 1}
# The matrix's entries are 256ths. What a file leaves out is BT.601, from YUV to BGR or from RGB to YUV.
MATRIX_UNIT = 256
FROM_YUV = ((298, 516, 0), (298, -100, -208), (298, 0, 409))
FROM_RGB = ((66, 129, 25), (-38, -74, 112), (112, -94, -18))
YUV_BIASES = (16, 128, 128)
BOOLEANS = {"true": True, "True": True, "t": True, "1": True, "false": False, "False": False, "f": False, "0": False}
# Switches that must be off, and what to do in their place.
REFUSED = {
    "ax_swap_switch": "send RGB888_U8",
    "single_line_mode": "turn it off",
    "support_rotation": "rotate the image before the call",
}
PADDINGS = {side: f"{side}_padding_size" for side in ("top", "bottom", "left", "right")}
# Those of a switch that is off, of a fourth channel or of a chip's own layout change nothing.
FIELDS = re.compile(
    rf"""aipp_mode | input_format | related_input_(rank|name) | (rbuv_swap|csc)_switch | crop | resize | padding
    | (mean|min|var_reci)_chn_[0-3] | (src_image_size|load_start_pos|crop_size|resize_output)_[wh]
    | matrix_r[0-2]c[0-2] | (in|out)put_bias_[0-2] | c?padding_value | max_src_image_size
    | {"|".join([*REFUSED, *PADDINGS.values()])}""",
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
            raise self.refusal("aipp_mode", f"{mode} is not supported; use static, and build a bundle for each setting")
        if (kind := fields.get("input_format")) not in CHANNELS:
            problem = f"{kind} is not supported" if kind else "is missing"
            raise self.refusal("input_format", f"{problem}; use {' or '.join(CHANNELS)}, and send such images")
        for field in filter(self._is_on, REFUSED):
            raise self.refusal(field, f"is not supported; {REFUSED[field]}")
        self._kind, self.name = kind, fields.get("related_input_name")
        self.rank = self._number("related_input_rank")
        for field in filter(self._is_on, ("rbuv_swap_switch", "csc_switch") if CHANNELS[kind] == 1 else ()):
            raise self.refusal(field, "a grey image has one channel; turn it off")

    def preprocess(self, name: str, shape: Sequence[int | None], layout: str) -> dict[str, Any]:
        """For the model's input of this shape."""
        sizes = dict(zip(layout.lower(), shape, strict=False))
        given = (1, 3) if self._is_on("csc_switch") else (CHANNELS[self._kind],)
        if len(shape) != 4 or not (channels := sizes["c"]) or channels not in given:
            problem = f'has {given[-1]} channels, which input "{name}" of {list(shape)} as {layout} does not take'
            raise self.refusal("input_format", f"{problem}; check it against --input_shape and --input_format")
        scales = [self._number(f"var_reci_chn_{channel}", 1) for channel in range(channels)]
        if 0 in scales:
            raise self.refusal(f"var_reci_chn_{scales.index(0)}", "0 would blank the channel; leave it out for 1")
        means = [
            self._number(f"mean_chn_{channel}") + self._number(f"min_chn_{channel}") for channel in range(channels)
        ]
        steps = self._colors(channels) | self._geometry(name, sizes["h"], sizes["w"])
        if "padding" in steps:
            # AIPP's value is a normalised one.
            value = self._number("padding_value")
            steps["padding"]["value"] = [mean + value / scale for mean, scale in zip(means, scales, strict=True)]
        std = [1 / scale for scale in scales] if set(scales) != {1} else None
        return steps | {"mean": means if any(means) else None, "std": std}

    def _colors(self, channels: int) -> dict[str, Any]:
        """A grey model gets the matrix's first row."""
        swaps, converts, is_yuv = self._is_on("rbuv_swap_switch"), self._is_on("csc_switch"), self._kind == PLANES
        pixels = {"pixel_format": "NV21" if swaps else "NV12"} if is_yuv else {"dtype": "uint8", "layout": "NHWC"}
        if not converts:
            unchanged = {"color_matrix": {"rows": [[1, 0, 0], [0, 1, 0], [0, 0, 1]]}}
            return pixels | (unchanged if is_yuv else {"reverse_channels": swaps})
        rows = [
            [self._whole(f"matrix_r{r}c{c}", default) / MATRIX_UNIT for c, default in enumerate(row)]
            for r, row in enumerate((FROM_YUV if is_yuv else FROM_RGB)[:channels])
        ]
        # Only the YUV side has biases.
        side, count = ("input", 3) if is_yuv else ("output", channels)
        biases = [self._whole(f"{side}_bias_{at}", default) for at, default in enumerate(YUV_BIASES[:count])]
        rows = [row[::-1] for row in rows] if swaps and not is_yuv else rows
        return pixels | {"color_matrix": {"rows": rows, f"{side}_offsets": biases}}

    def _geometry(self, name: str, height: int | None, width: int | None) -> dict[str, Any]:
        """Without the steps that change nothing. A size of 0 is that of the next step."""
        margins = {side: self._count(field) if self._is_on("padding") else 0 for side, field in PADDINGS.items()}
        crops, resizes = self._is_on("crop"), self._is_on("resize")
        steps: dict[str, Any] = {"padding": margins} if any(margins.values()) else {}
        if height is None or width is None:
            needs = {"input_format": self._kind == PLANES, "crop": crops, "resize": resizes, "padding": bool(steps)}
            for field in filter(needs.get, needs):
                raise self.refusal(field, f'needs one size, and that of input "{name}" is open; give it a fixed size')
            return {}
        room = [height - margins["top"] - margins["bottom"], width - margins["left"] - margins["right"]]
        described = f'input "{name}" has room for {room[1]} wide and {room[0]} high'
        if min(room) < 1:
            raise self.refusal("padding", f'leaves nothing of input "{name}"; use less', "bad_aipp")

        def sides(stem: str, default: Sequence[int], must_fit: bool) -> list[int]:
            found = [self._count(f"{stem}_{side}") or size for side, size in zip("hw", default, strict=True)]
            for side in (side for side, a, b in zip("hw", found, room, strict=True) if must_fit and a != b):
                raise self.refusal(
                    f"{stem}_{side}", f"{described}; give that size, or crop or resize to it", "bad_aipp"
                )
            return found

        sides("resize_output", room, resizes)
        part = sides("crop_size", room, not resizes) if crops else room
        size = sides("src_image_size", part, not (crops or resizes))
        for side in (side for side, count in zip("hw", size, strict=True) if count % 2 and self._kind == PLANES):
            raise self.refusal(f"src_image_size_{side}", f"a {PLANES} image has even sides; give one", "bad_aipp")
        part = part if crops else size
        starts = [self._whole(f"load_start_pos_{side}") * crops for side in "hw"]
        if any(not 0 <= start <= whole - count for start, count, whole in zip(starts, part, size, strict=True)):
            problem = f"passes the edge of an image {size[1]} wide and {size[0]} high; check src_image_size_w and _h"
            raise self.refusal("crop", problem, "bad_aipp")
        if part != size:
            steps["crop"] = dict(zip(("top", "left", "height", "width"), starts + part, strict=True))
        return (
            steps
            | ({"size": size} if room != size or part != size else {})
            | ({"resize": "linear"} if part != room else {})
        )

    def _count(self, field: str) -> int:
        if (number := self._whole(field)) < 0:
            raise self.refusal(field, f"{number} is negative; give a number of pixels", "bad_aipp")
        return number

    def _whole(self, field: str, default: int = 0) -> int:
        if (number := self._number(field, default)) % 1:
            raise self.refusal(field, f"{number} is no whole number; round it", "bad_aipp")
        return int(number)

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
