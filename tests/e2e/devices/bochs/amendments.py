"""What Bochs lacks, or has otherwise than Intel's manual: a file of `cpu`, a pattern and its replacement."""

import re
from pathlib import Path

PRELUDE = "#include <signal.h>\n#include <sys/socket.h>\ninline unsigned long xfd[2];\n"


def _start(name, functions, statements):
    return name, rf"[: ]({functions})\(.*\)[ a-z]*\n{{", rf"\g<0>\n{statements}\n"


AMENDMENTS = (
    _start("proc_ctrl.cc", "CPUID", f'#include "{Path(__file__).with_name("host_calls.h")}"'),
    # Linux crashes on a CPU that has fast short string moves, but fast strings off.
    _start("msr.cc", "rdmsr", "if (index == 0x1a0) return *msr = 1, true;"),
    # Linux leaves AMX off without the registers XFD and XFD_ERR. They make a thread's first use of a tile fault.
    _start("msr.cc", "rdmsr", "if (index / 2 == 0x1c4 / 2) return *msr = xfd[index % 2], true;"),
    _start("msr.cc", "wrmsr", "if (index / 2 == 0x1c4 / 2) return xfd[index % 2] = val_64, true;"),
    _start("avx/amx.cc", "check_tile|TILEZERO_Tnnn", "if (xfd[0]) xfd[1] = xfd[0], exception(BX_NM_EXCEPTION, 0);"),
    ("cpuid.cc", r"(BX_ISA_XSAVES\)\)\s+leaf->eax \|= )\(1<<3\)", r"\g<1>3 << 3"),
    ("crregs.cc", r"XTILEDATA_BIT\].attr += BX_XSAVE_ALIGN64", r"\g<0> | BX_XSAVE_XFD_SUPPORT"),
    # With AMX on, a decoded instruction may lie one line farther on, and would outlive a write to its bytes.
    ("icache.h", "line_mask > mask", "line_mask / 2 > mask"),
    # A switch of threads would swap each tile's height and width, and lose its rows.
    ("xsave.cc", r"(tilecfg\[n\]\.)rows(;\n.*tilecfg\[n\]\.)bytes_per_row", r"\1bytes_per_row\2rows"),
    ("xsave.cc", "row < BX_TILE_REGISTERS", "row < BX_TILE_MAX_ROWS"),
    ("xsave.cc", "tile_use_tracker == 0", "tile_use_tracker != 0"),
    # The tile unit's signed bytes keep their signs.
    ("avx/amx.cc", r"Bit32s\(([xy]byte)", r"Bit32s((Bit8s) \1"),
    # A short displacement counts the operand's own size.
    ("decoder/ia_opcodes_evex.def", r"(BX_IA_EVEX_VDPBF16PS.*)OP_mVdq32", r"\1OP_mVdq"),
    ("decoder/ia_opcodes_evex.def", r"(BX_IA_EVEX_VPINSRB_VdqEbIb,.*)OP_Ew", r"\1OP_Eb"),
    # The upper half of VCVTNE2PS2BF16 comes from the start of its first operand.
    ("avx/avx512_bf16.cc", r"bfloat16\(op1.vmm32u\(n\)\)", "bfloat16(op1.vmm32u(n - DWORD_ELEMENTS(len)))"),
)


def amend(source):
    for name, pattern, replacement in AMENDMENTS:
        path = source / "cpu" / name
        text, count = re.subn(pattern, replacement, path.read_text("latin-1"))
        assert count, f"{name} has no {pattern}"
        path.write_text(PRELUDE * (name.endswith(".cc") and PRELUDE not in text) + text, "latin-1")
