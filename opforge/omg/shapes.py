"""From ATC's shapes, ranges and gears to the `inputs` and `dims` of a conversion.

A gear is one set of sizes that ATC builds code for. A library takes the smallest range that has them all.
"""

import math
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from opforge.client.records import Check
from opforge.errors import invalid
from opforge.omg.flags import items_of

Options = dict[str, Any]
Shapes = dict[str, list[str]]
# An input's name, and one of its axes.
Place = tuple[str, int]

EXAMPLES = {
    "input_shape": "a:1,3,224,224;b:1~8,10",
    "input_shape_range": "a:[1~8,3,224,224];b:[1,10~20]",
    "dynamic_batch_size": "1,2,4,8",
    "dynamic_image_size": "416,416;832,832",
    "dynamic_dims": "1,64;8,128",
}
GEAR_FLAGS = ("dynamic_batch_size", "dynamic_image_size", "dynamic_dims")
NUMBER, OPEN = "[0-9]{1,19}", "-1"


def shape_options(flags: Mapping[str, str]) -> Options:
    if len(given := [flag for flag in ("input_shape_range", *GEAR_FLAGS) if flag in flags]) > 1:
        raise invalid("bad_flag", f"--{given[1]}", f"does not go with --{given[0]}; remove one of them")
    flag = given[0] if given else "input_shape"
    shapes = _shapes(flags, "input_shape") | _shapes(flags, "input_shape_range")
    sizes = {(name, axis): size for name, shape in shapes.items() for axis, size in enumerate(shape)}
    open_places = [place for place, size in sizes.items() if size == OPEN]
    ranges: dict[Place, tuple[str, dict[str, int]]] = {}
    if flag in GEAR_FLAGS:
        ranges = _of_gears(flag, _gears(flag, flags[flag]), open_places)
    for place, size in sizes.items():
        if found := re.fullmatch(f"({NUMBER})~({NUMBER})", size):
            ranges[place] = _name_of(place), {"min": int(found[1]), "max": int(found[2])}
        elif not (place in ranges or size.isdecimal()):
            problem = f'"{size}" in the shape of "{place[0]}" has no largest size, which a library needs'
            raise invalid("unsupported_flag", f"--{flag}", f"{problem}; write a range in its place, as 1~512")
    named = {place: ranges[place][0] if place in ranges else int(size) for place, size in sizes.items()}
    inputs = [{"name": name, "shape": [named[name, at] for at in range(len(x))]} for name, x in shapes.items()]
    return {"inputs": inputs, "dims": dict(ranges.values())}


def _unreadable(flag: str, text: str) -> Exception:
    return invalid("bad_flag", f"--{flag}", f'cannot read "{text}"; write it as "{EXAMPLES[flag]}"')


def _shapes(flags: Mapping[str, str], flag: str) -> Shapes:
    shapes: Shapes = {}
    for text in items_of(flags.get(flag, "")):
        # A name may hold colons.
        name, _, shape = (part.strip() for part in text.rpartition(":"))
        shape = shape.removeprefix("[").removesuffix("]") if flag == "input_shape_range" else shape
        sizes = [re.sub(r"\s*~\s*", "~", size.strip()) for size in shape.split(",")] if shape.strip() else []
        if not (name and all(re.fullmatch(f"-[12]|{NUMBER}(~(-1|{NUMBER}))?", size) for size in sizes)):
            raise _unreadable(flag, text)
        if shapes.setdefault(name, sizes) is not sizes:
            raise invalid("bad_flag", f"--{flag}", f'"{name}" is named twice; name each input once')
    return shapes


def _gears(flag: str, text: str) -> list[list[int]]:
    items = items_of(text.replace(",", ";") if flag == "dynamic_batch_size" else text)
    gears = [[size.strip() for size in item.split(",")] for item in items]
    if len(set(map(len, gears))) != 1 or not all(re.fullmatch(NUMBER, size) for gear in gears for size in gear):
        raise _unreadable(flag, text)
    return [list(map(int, gear)) for gear in gears]


def _of_gears(flag: str, gears: list[list[int]], places: Sequence[Place]) -> dict[Place, tuple[str, dict[str, int]]]:
    columns = list(zip(*gears, strict=True))
    if flag == "dynamic_dims":
        # Sizes that are equal in every gear are one dimension.
        names = [_name_of(places[columns.index(each)]) for each in columns] if len(columns) == len(places) else []
        groups, wanted = [list(places)], f"{len(columns)} in all"
    else:
        names = ["batch"] if flag == "dynamic_batch_size" else ["height", "width"]
        if len(columns) != len(names):
            raise _unreadable(flag, ",".join(map(str, gears[0])))
        groups = [[each for each in places if each[0] == name] for name in dict(places)]
        wanted = f"for the {' and the '.join(names)} of each input that changes"
    if not places or any(len(group) != len(names) for group in groups):
        raise invalid("bad_flag", f"--{flag}", f"--input_shape has -1 in {len(places)} places; write it {wanted}")
    ranges = [
        {"min": min(x), "max": max(x), "step": math.gcd(*x) or 1, "typical": statistics.median_low(x)} for x in columns
    ]
    return {place: (name, x) for group in groups for place, name, x in zip(group, names, ranges, strict=True)}


def _name_of(place: Place) -> str:
    return f"{place[0][-80:].strip()}_{place[1]}"


def with_the_models_names(options: Options, found: Check) -> Options:
    """Equal ranges are one dimension where the model says so, as it does of a text's ids and their mask."""
    axes, dims, first = {port.name: port.axes or () for port in found.inputs}, options["dims"], dict[Any, str]()

    def shared(size: int | str, own_name: str | None, axis: int) -> int | str:
        is_named = own_name and isinstance(size, str)
        return first.setdefault((own_name, axis, *dims[size].items()), str(size)) if is_named else size

    inputs = []
    for entry in options["inputs"]:
        names = dict(enumerate(axes.get(entry["name"], ())))
        inputs.append(entry | {"shape": [shared(size, names.get(at), at) for at, size in enumerate(entry["shape"])]})
    used = {size for entry in inputs for size in entry["shape"]}
    return options | {"inputs": inputs, "dims": {name: each for name, each in dims.items() if name in used}}


def may_share_dimensions(flags: Mapping[str, str], options: Options) -> bool:
    dynamic = [entry for entry in options.get("inputs", ()) if any(isinstance(size, str) for size in entry["shape"])]
    return len(dynamic) > 1 and flags.keys().isdisjoint(GEAR_FLAGS)
