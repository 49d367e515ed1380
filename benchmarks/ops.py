"""The 36 ops in float32 on one thread, against the faster of NumPy and ONNX Runtime."""

import statistics
from functools import partial

from threadpoolctl import threadpool_limits

from benchmarks import harness
from benchmarks.op_cases import Case, cases

SIDES = (200, 1000)


def measure(case: Case) -> dict[str, float]:
    runs = {"opforge": harness.opforge_run(case.inputs, case.out, op=case.op, attrs=case.attrs)}
    runs["numpy"] = partial(case.numpy, *case.inputs, out=case.out)
    if case.onnx:
        runs["onnxruntime"] = harness.onnxruntime_run(case.onnx, case.inputs, case.out)
    harness.check_agreement(runs, case.out)
    return harness.time_in_turns(runs)


def main() -> None:
    columns = [
        f"{side * side:,}: opforge" if name == "opforge" else name
        for side in SIDES
        for name in ("opforge", "NumPy", "ORT", "ratio")
    ]
    harness.print_header(f"Ops on {harness.target()}, in microseconds", "op", *columns)
    ratios = {}
    with threadpool_limits(1):
        for sizes in zip(*map(cases, SIDES), strict=True):
            cells = []
            for side, case in zip(SIDES, sizes, strict=True):
                times = measure(case)
                ratios[f"{case.op} at {side * side:,}"] = ratio = harness.speedup(times)
                cells += [*harness.microseconds(times), f"{ratio:.2f}"]
            harness.print_row(sizes[0].op, *cells)
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
    median = statistics.median(ratios.values())
    print(f"\nMedian {median:.2f}x, geometric mean {mean:.2f}x; the least is {ratios[worst]:.2f}x, {worst}.")
