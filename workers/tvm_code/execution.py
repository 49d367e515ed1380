"""The only place that executes a source. Each time it is in a fresh child, and a fault there is told by its line."""

import importlib.util
import linecache
import re
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from opforge.errors import InputError, OpforgeError
from ops.dsl.refusals import Refusal
from ops.dsl.source import Function
from ops.tvm_code.source import TvmSource
from ops.tvm_errors import cause_of
from workers.tvm_code import huawei
from workers.tvm_code.isolation import Ended, Reply, run_apart
from workers.tvm_code.paths import without_paths

MODULE = "opforge_source"
# How TVMScript's parser points at a fault.
SCRIPT_PLACE = re.compile(rf"error: (?P<problem>.*?)\n *--> \S*{MODULE}\.py:(?P<line>\d+):(?P<column>\d+)", re.DOTALL)

# What code for an older TVM meets, and what to write in its place.
OLD_NAMES = {
    r"(name 'tir' from 'tvm(\.script)?'|'tvm(\.script)?' has no attribute 'tir'|named 'tvm(\.script)?\.tir')": (
        "This TVM has tirx and s_tir in place of tir"
    ),
    r"'tvm\.te' has no attribute 'create_schedule'": "Return the tensors, or an s_tir.Schedule of them",
    r"TIR verifier does not support statement s_tir\.": "A function with blocks needs @T.prim_func(s_tir=True)",
}


class OutOfTime(BaseException):
    """It passes a source's own `except Exception`."""


def execute(
    function: Function, seconds: float, work: Callable[[Callable[[], ModuleType]], Reply]
) -> tuple[Any, list[np.ndarray]]:
    """`work` runs in the child, and is given a function that imports the source."""
    source = function.source
    assert isinstance(source, TvmSource)

    def child() -> Reply:
        try:
            signal.signal(signal.SIGALRM, _out_of_time)
            signal.setitimer(signal.ITIMER_REAL, seconds)
            facts, arrays = work(lambda: _imported(source))
            return {"result": facts}, arrays
        except BaseException as error:
            signal.setitimer(signal.ITIMER_REAL, 0)
            if not isinstance(error, OpforgeError | Refusal):
                print(without_paths(traceback.format_exc()), end="", file=sys.stderr)
            return {"fault": _fault(error, seconds)}, []

    try:
        reply, arrays = run_apart(child)
        if "fault" not in reply:
            return reply["result"], arrays
        line, column, problem, code = reply["fault"]
        code = code if re.fullmatch(r"\w{1,64}", code) else "bad_source"
        error = source.lines.error(int(line or function.node.lineno), int(column or 1), str(problem)[:2000], code)
    except Ended as ended:
        raise at_definition(function, f"running the source {ended}") from None
    except (TypeError, ValueError, LookupError):
        raise at_definition(function, "running the source gave no result that can be read") from None
    raise error


def at_definition(function: Function, problem: str, code: str = "bad_source") -> InputError:
    return function.source.lines.located(Refusal(problem, function.node, code))


def _out_of_time(*_: object) -> None:
    raise OutOfTime


def _imported(source: TvmSource) -> ModuleType:
    """From a file, since TVMScript reads the text of what it parses."""
    if source.is_huawei:
        huawei.install()
    path, text = Path(f"{MODULE}.py").resolve(), source.runnable
    path.write_text(text, encoding="utf-8")
    # Python would decode the file by its "coding" comment. Unlike `splitlines`, it ends no line at a form feed.
    linecache.cache[str(path)] = (len(text), None, re.findall(r".*\n", text), str(path))
    spec = importlib.util.spec_from_file_location(MODULE, path)
    assert spec is not None
    module = sys.modules[MODULE] = importlib.util.module_from_spec(spec)
    exec(compile(text, path, "exec", dont_inherit=True), vars(module))
    return module


def _fault(error: BaseException, seconds: float) -> tuple[int | None, int | None, str, str]:
    """The line, the column, the problem and its code."""
    said = without_paths(str(error))
    advice = "".join(f". {fix}" for pattern, fix in OLD_NAMES.items() if re.search(pattern, said))
    if place := SCRIPT_PLACE.search(said):
        return (
            int(place["line"]),
            int(place["column"]),
            f"TVMScript: {cause_of(Exception(place['problem']))}{advice}",
            "bad_source",
        )
    frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename.endswith(f"{MODULE}.py")]
    line, column = (frames[-1].lineno, (frames[-1].colno or 0) + 1) if frames else (None, None)
    if isinstance(error, SyntaxError) and not frames:
        line, column = error.lineno, error.offset
    if isinstance(error, OutOfTime):
        problem = f"it was still running after {seconds:.3g} s, its share of OPFORGE_BUILD_TIMEOUT_SECONDS"
        return line, column, problem, "timeout"
    if isinstance(error, OpforgeError | Refusal):
        return line, column, said, error.code
    code = "out_of_memory" if isinstance(error, MemoryError) else "bad_source"
    return line, column, f"{type(error).__name__}: {cause_of(Exception(said))}".rstrip(": ") + advice, code
