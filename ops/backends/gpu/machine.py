"""What this machine's drivers have, and what they need in the sandbox."""

import subprocess
import sys
from functools import cache

from opforge.plugin import Access
from ops.backends.gpu import probe

PROBE_SECONDS = 60
# Drivers read the topology of the machine. Those outside /usr/lib are found through their vendor's file.
DRIVERS = Access(
    readable=(
        *("/etc/OpenCL", "/usr/share/pocl", "/usr/share/drirc.d", "/usr/local/cuda*", "/opt/intel", "/opt/rocm*"),
        *("/proc/devices", "/proc/driver/nvidia", "/proc/modules", "/proc/sys/vm/mmap_min_addr"),
        *("/sys/bus/pci", "/sys/class/drm", "/sys/class/kfd", "/sys/dev/char", "/sys/devices", "/sys/module/nvidia*"),
    ),
    device_files=(
        "/dev/dri/renderD*",
        "/dev/kfd",
        "/dev/mali0",
        "/dev/nvidia[0-9]*",
        "/dev/nvidiactl",
        "/dev/nvidia-uvm",
    ),
    environment={"OPFORGE_DEVICE_LOG": "1"},
)


@cache
def ask_driver(device: str) -> int:
    """What `probe` says, or 0 if the driver is missing, crashes or hangs."""
    command = [sys.executable, "-I", "-S", probe.__file__, device]
    try:
        return int(subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=PROBE_SECONDS).split()[-1])
    except subprocess.SubprocessError:
        return 0
