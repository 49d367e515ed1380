"""Find the innermost loops in the assembly of a build, and count what they do."""

import re
from dataclasses import dataclass
from unittest import mock

from ops.backends.cpu.objects import object_code

# By machine: a multiplication of whole vectors, any scalar float arithmetic, a float register on the stack, and a call.
X86 = (r"v?(fn?madd\d+|mul)ps", r"v?(fn?madd\d+|mul|add|sub)ss", r".*%.mm\d+, -?\d*\(%rsp\)", r"call")
ARM64 = (r"f(mla|mls|mul)\b.*\.4s", r"f(madd|mul|add|sub)\s+s\d", r"st\w+\s+[qds]\d.*\[(sp|x29)", r"bl\s")
PATTERNS = {
    "x86_64": X86,
    "AMD64": X86,
    "aarch64": ARM64,
    "arm64": ARM64,
    "armv7l": (r"vm(la|ls|ul)\.f32\s+q", r"v(mla|mul|add|sub)\.f32\s+s", r"vstm|vst.*\bsp\b|vst1.64", r"bl\s"),
    "riscv64": (r"vf(n?m(acc|add|sub|sac)|mul)\.v", r"f(n?madd|mul|add|sub)\.s", r"vs\dr|fs[wd]\s.*\(sp\)", "call"),
    # It has no stack for values; an engine gives them registers.
    "wasm32": (r"f32x4\.mul", r"f32\.(mul|add|sub)", r"(?!)", r"call\s"),
}


@dataclass
class Loop:
    lines: list[str]
    vector_products: int
    scalar_arithmetic: int
    spills: int
    calls: int


def assembly_of(build):
    """Of the kernels that `build()` makes."""
    texts = []

    def recording(functions, target):
        texts.append(object_code(functions, target, "s").decode())
        return b""

    with mock.patch("ops.backends.cpu.steps.object_code", recording), mock.patch("workers.compiler.linker.link"):
        built = build()
    return built, "".join(texts)


def innermost_loops(lines, machine):
    """Each stretch from a label to a jump back to it, which holds no other such stretch."""
    labels, spans = {}, []
    for number, line in enumerate(lines):
        if line.endswith(":") or line == "loop":
            labels[line.rstrip(":")] = number
        elif (label := "loop" if line == "end_loop" else line.split()[-1]) in labels:
            spans.append((labels[label], number))
    inner = [(a, b) for a, b in spans if not any(a <= c and d <= b and (a, b) != (c, d) for c, d in spans)]
    bodies = ([line for line in lines[a : b + 1] if not line.endswith(":")] for a, b in inner)
    return [
        Loop(body, *(sum(bool(re.match(pattern, line)) for line in body) for pattern in PATTERNS[machine]))
        for body in bodies
    ]


def loops_by_function(assembly, machine):
    lines = [line.strip() for line in assembly.splitlines()]
    text = "\n".join(line for line in lines if re.match(r"\.?LBB\S*:|[a-z_]", line))
    _, *parts = re.split(r"(?m)^_?([a-z_]\w+):$", text)
    functions = zip(parts[::2], parts[1::2], strict=True)
    return {name: innermost_loops(body.strip().splitlines(), machine) for name, body in functions}
