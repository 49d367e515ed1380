"""Build Bochs and its guest, and start them."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tests.e2e.devices.bochs.amendments import amend
from workers.compiler.zig import TEMPLATES

HERE = Path(__file__).parent
FEATURES = "x86-64 avx evex amx vmx=2 cet cpu-level=6 all-optimizations pci long-phy-address"
PACKAGES = ("isolinux", "syslinux-common")
C_LIBRARY = ("libc.so.6", "libm.so.6", "libpthread.so.0", "libdl.so.2")
KERNEL_OPTIONS = "console=ttyS0 mitigations=off nokaslr quiet tsc=reliable transparent_hugepage=never rootfstype=ramfs"
SETTINGS = """
megs: 2048
cpu: model=sapphire_rapids, ips=50000000, ignore_bad_msrs=1
romimage: file={source}/bios/BIOS-bochs-latest
vgaromimage: file={source}/bios/VGABIOS-lgpl/VGABIOS-lgpl-latest.bin
ata0-master: type=cdrom, path=guest.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console.log
speaker: enabled=0
clock: sync=none
log: bochs.log
panic: action=fatal
"""


def build_bochs(source):
    """In place, and only once. It takes a few minutes."""
    if (source / "bochs").exists():
        return
    if not (source / "Makefile").exists():
        amend(source)
    options = ["--with-nogui", "--disable-docbook", "--disable-readline", "--disable-show-ips"]
    subprocess.run(["./configure", *options, *(f"--enable-{x}" for x in FEATURES.split())], cwd=source, check=True)
    subprocess.run(["make", f"-j{os.cpu_count()}"], cwd=source, check=True)


def build_guest(folder):
    """A disc with Debian's kernel, this machine's C library, and `guest.c`."""
    run = partial(subprocess.run, cwd=folder, check=True, stdout=subprocess.PIPE, text=True)
    kernel = run(["apt-cache", "depends", "linux-image-cloud-amd64"]).stdout.split()[2]
    run(["apt-get", "download", kernel, *PACKAGES])
    for package in folder.glob("*.deb"):
        run(["dpkg", "--extract", package, "debian"])
    root, disc = folder / "root", folder / "disc"
    for each in (root / "lib64", root / "lib", disc):
        each.mkdir(parents=True)
    shutil.copy("/lib64/ld-linux-x86-64.so.2", root / "lib64")
    for name in C_LIBRARY:
        shutil.copy(Path("/lib/x86_64-linux-gnu", name), root / "lib")
    run(["cc", "-O2", f"-I{TEMPLATES}", HERE / "guest.c", "-o", root / "init"])
    run("cd root && find . | cpio --quiet -o -H newc > ../disc/initrd", shell=True)
    shutil.copy(next(folder.glob("debian/boot/vmlinuz*")), disc / "linux")
    for name in ("ISOLINUX/isolinux.bin", "syslinux/modules/bios/ldlinux.c32"):
        shutil.copy(folder / "debian/usr/lib" / name, disc)
    (disc / "isolinux.cfg").write_text(f"default /linux initrd=/initrd {KERNEL_OPTIONS}\n")
    booting = ["-b", "isolinux.bin", "-no-emul-boot", "-boot-load-size", "4", "-boot-info-table"]
    run(["genisoimage", "-quiet", *booting, "-o", "guest.iso", disc])


@contextmanager
def started(source):
    """The path of its socket. The first connection waits for Linux to boot."""
    build_bochs(source)
    with tempfile.TemporaryDirectory() as name, socket.socket(socket.AF_UNIX) as listener:
        build_guest(folder := Path(name))
        (folder / "bochsrc").write_text(SETTINGS.format(source=source))
        listener.bind(str(folder / "socket"))
        listener.listen()
        bochs = subprocess.Popen(
            [source / "bochs", "-q"],
            cwd=folder,
            env={"LISTENER": str(listener.fileno())},
            pass_fds=[listener.fileno()],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        # Bochs alone holds it, so that a connection fails once Bochs has ended.
        listener.close()
        try:
            yield folder / "socket"
        finally:
            os.killpg(bochs.pid, signal.SIGKILL)
            bochs.wait()
