"""A library for a mixed fleet, against one for each of its variants alone."""

import tempfile
from pathlib import Path

from benchmarks import contenders, harness
from benchmarks.low_precision import BY_NAME, library_bytes, quantise
from benchmarks.models import REST_SECONDS, THREADS
from opforge.manifest import Manifest
from ops.plugins import load_registry, why_not_runnable
from workers.verification.variants import asking_for

NETWORKS = ("ResNet-50", "MobileNetV2", "MiniLM-L6")


def _rows(name: str, precision: str, fleet: str, model: Path) -> None:
    inputs = BY_NAME[name].save(model)
    if precision == "int8":
        quantise(model, inputs, name)
    shared = harness.convert([model], target=fleet, verify=False)
    for variant in Manifest.model_validate_json((shared / "manifest.json").read_bytes()).variants or ():
        single, ratios = harness.convert([model], target=variant, verify=False), [""] * len(THREADS)
        for at, threads in enumerate(() if why_not_runnable(load_registry().target(variant)) else THREADS):
            with asking_for(variant):
                runs = {str(each): contenders.opforge(each, inputs, threads) for each in (shared, single)}
            times = harness.time_in_turns(runs, rest=REST_SECONDS * (threads > 1))
            ratios[at] = f"{times[str(shared)] / times[str(single)]:.2f}"
        harness.print_row(name, precision, variant, *ratios, f"{library_bytes(shared) / library_bytes(single):.2f}")


def main() -> None:
    fleet = "x86-64-any" if harness.target().startswith("x86") else "aarch64-any"
    times = (f"time on {n} thread{'s' * (n > 1)}" for n in THREADS)
    harness.print_header(f"{fleet} over a single target", "network", "precision", "variant", *times, "size")
    with tempfile.TemporaryDirectory() as folder:
        for name, precision in (*((each, "float32") for each in NETWORKS), (NETWORKS[0], "int8")):
            _rows(name, precision, fleet, Path(folder, "net.onnx"))
