"""Print one function of a static library as assembly: `python disassembler.py SYMBOL < LIBRARY`.

A library is the work of a build that read a user's files. So this is a process of its own, which gives up all but its
standard streams before it reads one. The shared library would not do, as it is stripped of its kernels' names.
"""

import errno
import io
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO

import capstone
import lief
import seccompy

MAX_INSTRUCTIONS, MAX_CPU_SECONDS, MAX_MEMORY_BYTES = 20_000, 20, 2**31
# A larger member of the archive is the weights.
MAX_OBJECT_BYTES = 2**26
SYSTEM_CALLS = "brk close exit_group futex lseek madvise mmap mremap munmap read rt_sigaction rt_sigreturn write"
X86, ARM, ARM64, RISCV = capstone.CS_ARCH_X86, capstone.CS_ARCH_ARM, capstone.CS_ARCH_ARM64, capstone.CS_ARCH_RISCV
# By the names that ELF, Mach-O and COFF have for them.
MACHINES = {
    **dict.fromkeys(("X86_64", "AMD64"), (X86, capstone.CS_MODE_64)),
    **dict.fromkeys(("AARCH64", "ARM64"), (ARM64, capstone.CS_MODE_ARM)),
    "ARM": (ARM, capstone.CS_MODE_ARM),
    "RISCV": (RISCV, capstone.CS_MODE_RISCV64 | capstone.CS_MODE_RISCVC),
}


def confine() -> None:
    for kind, most in ((resource.RLIMIT_CPU, MAX_CPU_SECONDS), (resource.RLIMIT_DATA, MAX_MEMORY_BYTES)):
        with suppress(ValueError):  # It is lower already.
            resource.setrlimit(kind, (most, most))
    # A kernel that lacks seccomp is reported by the workers, whose builds matter more.
    with suppress(OSError):
        rules = seccompy.Filter(seccompy.Action.ERRNO | errno.EPERM, flags=seccompy.FilterFlag.TSYNC)
        for name in SYSTEM_CALLS.split():
            rules.allow(name)
        rules.load()


def objects(archive: BinaryIO) -> Iterator[Any]:
    """Each member of an `ar` archive has a header of 60 bytes, which BSD's form follows with the name."""
    start = len(b"!<arch>\n")
    while archive.seek(start) and (header := archive.read(60)):
        size, name_bytes = int(header[48:58]), int(header[3:16]) if header.startswith(b"#1/") else 0
        if size <= MAX_OBJECT_BYTES and (found := lief.parse(io.BytesIO(archive.read(size)[name_bytes:]))):
            yield found
        start += len(header) + size + size % 2


def functions(unit: Any) -> tuple[str, dict[Any, tuple[Any, int]]]:
    """The machine's name, and the section and offset of each global symbol."""
    if isinstance(unit, lief.MachO.Binary):
        placed = ((each, unit.sections[each.numberof_sections - 1]) for each in unit.symbols if each.numberof_sections)
        own = ((each, part) for each, part in placed if each.name[0] == "_")
        found = {each.name[1:]: (part, each.value - part.virtual_address) for each, part in own}
        return unit.header.cpu_type.name, found
    is_elf = isinstance(unit, lief.ELF.Binary)
    symbols = (each for each in unit.symbols if each.section and each.is_function)
    machine = unit.header.machine_type if is_elf else unit.header.machine
    return machine.name, {each.name: (each.section, each.value) for each in symbols}


def code_of(archive: BinaryIO, symbol: str) -> tuple[bytes, int, int]:
    """With Capstone's machine and mode."""
    for unit in objects(archive):
        name, found = functions(unit)
        if symbol in found and name in MACHINES:
            (section, start), (machine, mode) = found[symbol], MACHINES[name]
            ends = (offset for other, offset in found.values() if other.offset == section.offset and offset > start)
            code = bytes(section.content[start & ~(machine == ARM) : min(ends, default=section.size)])
            return code, machine, capstone.CS_MODE_THUMB if machine == ARM and start % 2 else mode
    sys.exit("the disassembler cannot read this function")


def listing(code: bytes, machine: int, mode: int) -> Iterator[str]:
    reader, done, has_unknown = capstone.Cs(machine, mode), 0, False
    while done < len(code):
        # As far as Capstone knows the instructions.
        if not (run := list(reader.disasm_lite(code[done : done + 4096], done))):
            is_short = machine == RISCV and code[done] & 3 != 3
            unknown, has_unknown = code[done : done + (1 if machine == X86 else 2 if is_short else 4)], True
            run = [(done, len(unknown), ".byte", ", ".join(map(hex, unknown)))]
        for address, length, mnemonic, operands in run:
            yield f"{address:6x}:  {mnemonic:<14} {operands}".rstrip()
            done += length
    if has_unknown:
        yield "; A .byte line is data, or an instruction that Capstone does not know, such as RISC-V's for vectors."


if __name__ == "__main__":
    lief.logging.disable()
    confine()
    lines = listing(*code_of(sys.stdin.buffer, sys.argv[1]))
    print(*islice(lines, MAX_INSTRUCTIONS), sep="\n")
    if next(lines, None):
        print(f"; Only the first {MAX_INSTRUCTIONS} instructions are shown.")
