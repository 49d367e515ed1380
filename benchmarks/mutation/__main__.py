"""python -m benchmarks.mutation FOLDER...: plant faults in each case under the folders, and count those that pass."""

import argparse
import json
import sys
import tempfile
import zlib
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.mutation.trials import Make, stand_in, trials
from opforge.specs import ConvertOptions, Limits
from ops.plugins import host_target, load_registry
from ops.requests import canonical_convert_options
from workers.build import Builder
from workers.converters.common.uploads import unpack
from workers.converters.conversion import read_model
from workers.graph.model import Model

BAR = 0.99


def read_case(folder: Path, scratch: Path, native: bool) -> tuple[Model, list[np.ndarray], Make]:
    """A case's `case.json` has its `files`, and the `name`, `shape` and `file` of its `inputs` and `outputs`."""
    case, registry, limits = json.loads((folder / "case.json").read_text()), load_registry(), Limits()
    ports = [{"name": each["name"], "shape": each["shape"]} for each in case["inputs"]]
    asked = ConvertOptions.model_validate({"inputs": ports, "outputs": [each["name"] for each in case["outputs"]]})
    options = canonical_convert_options(asked, case["files"], registry, host_target(registry))
    _, model = read_model(
        unpack(folder, case["files"], Path(tempfile.mkdtemp(dir=scratch)), limits), options, registry, limits
    )
    inputs = [np.load(folder / each["file"]) for each in case["inputs"]]
    if not native:
        return model, inputs, partial(stand_in, inputs)
    builder = Builder(scratch / "zig-cache", limits)
    return model, inputs, lambda graph, folder: builder.make(options, graph, folder).start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--draws", type=int, default=6, help="of each kind of fault, for each case")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every", type=int, default=1, help="take only every Nth case")
    parser.add_argument("--native", action="store_true", help="compile each fault into a library")
    parser.add_argument("--only-shipped", action="store_true", help="keep the faults out of verification's own builds")
    asked = parser.parse_args()

    counts = Counter[tuple[str, str]]()
    with tempfile.TemporaryDirectory() as scratch:
        for file in sorted(file for folder in asked.folders for file in folder.rglob("case.json"))[:: asked.every]:
            name = f"{file.parent.parent.name}/{file.parent.name}"
            case, seed = read_case(file.parent, Path(scratch), asked.native), zlib.crc32(name.encode(), asked.seed)
            for trial in trials(*case, asked.draws, seed, asked.only_shipped):
                counts[trial.fault, trial.status] += 1
                if trial.status != ("passed" if trial.fault == "none" else "failed"):
                    print(f"{name}: {trial.fault} {trial.place}: {trial.status}", flush=True)

    print("| fault | failed | not run | passed |\n|---|---|---|---|")
    for fault in sorted({fault for fault, _ in counts}):
        print(f"| {fault} |", *(f"{counts[fault, status]} |" for status in ("failed", "not_run", "passed")))
    harmful = sum(count for (fault, _), count in counts.items() if fault != "none")
    caught = sum(count for (fault, status), count in counts.items() if fault != "none" and status == "failed")
    print(f"caught {caught} of {harmful} harmful faults, and failed {counts['none', 'failed']} right builds")
    return int(caught < BAR * harmful or counts["none", "failed"] > 0 or not harmful)


if __name__ == "__main__":
    sys.exit(main())
