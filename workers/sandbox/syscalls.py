"""The system calls of a build. Any other fails as if the kernel lacked it, which libraries are ready for."""

import errno
import fcntl
import mmap
import os
import resource
import socket
import termios
from contextlib import suppress

from seccompy import Action, ArgCmp, Args, CmpOp, Filter, FilterFlag

# Landlock decides which paths these reach.
FILES = """
    access chdir close close_range copy_file_range dup dup2 dup3 faccessat faccessat2 fadvise64 fchdir fdatasync flock
    fstat fstatfs fsync ftruncate getcwd getdents64 lseek lstat mkdir mkdirat newfstatat open openat pread64 preadv
    pwrite64 pwritev read readlink readlinkat readv rename renameat renameat2 rmdir sendfile stat statfs statx umask
    unlink unlinkat write writev
"""
MEMORY = "brk get_mempolicy madvise mbind membarrier mincore mmap mprotect mremap msync munmap set_mempolicy"
PROCESSES = """
    arch_prctl execve exit exit_group fork rseq rt_sigaction rt_sigprocmask rt_sigreturn set_robust_list
    set_tid_address sigaltstack vfork wait4 waitid
"""
WAITING = """
    alarm clock_nanosleep epoll_create1 epoll_ctl epoll_pwait epoll_wait eventfd2 futex nanosleep pause pipe pipe2 poll
    ppoll pselect6 restart_syscall rt_sigsuspend sched_yield select setitimer
"""
FACTS = """
    clock_getres clock_gettime getcpu getegid geteuid getgid getpgid getpgrp getpid getppid getrandom getrlimit
    getrusage gettid gettimeofday getuid sched_get_priority_max sched_get_priority_min sched_getaffinity sched_getparam
    sched_getscheduler sysinfo time times uname
"""
# These succeed and do nothing. Landlock does not guard a file's mode or dates, and no process may leave the group.
IGNORED = "chmod fchmod fchmodat sched_setaffinity setpgid setsid utimensat"
# A process may confine itself further, as the one that runs a source does.
NARROWING = "landlock_add_rule landlock_create_ruleset landlock_restrict_self"
SIGNALS = "kill tgkill"
# With a GPU. `mmap` then also gives shared memory, which drivers pin.
DRIVERS = "bind getsockname listen mlock mmap munlock setsockopt"
# The families of ioctl that act on terminals, sockets and file systems.
FILE_REQUESTS = (*b"TXfrv", 0x15, 0x89, 0x94, 0xF5)
SOCKET_TYPE_BITS = 0xF
# CLONE_PARENT, and each kind of namespace.
ESCAPING_CLONES = 0x8000 | 0x7E020000
PR_SET_NAME, PR_GET_NAME, PR_SET_NO_NEW_PRIVS = 15, 16, 38


def _bits(argument: int, mask: int, value: int) -> Args:
    return [ArgCmp(argument, CmpOp.MASKED_EQ, value, mask)]


def build_filter(own_pid: int | None, has_device: bool = False) -> Filter:
    """With `own_pid`, signals reach only that process: for kernels where Landlock cannot keep them in the build."""
    rules = Filter(Action.ERRNO | errno.ENOSYS, flags=FilterFlag.TSYNC)

    def add(names: str, error: int | None = None, when: Args | None = None) -> None:
        """The first rule that matches a call decides."""
        for name in names.split():
            with suppress(ValueError):  # Arm lacks the older calls.
                rules.allow(name, args=when) if error is None else rules.errno(name, error, args=when)

    if has_device:
        # NVIDIA's driver does not start without a socket of its own. This kind sends nothing until it is connected.
        add("socket", when=[*_bits(0, 2**32 - 1, socket.AF_UNIX), *_bits(1, SOCKET_TYPE_BITS, socket.SOCK_SEQPACKET)])
        add("connect", errno.ENOENT)
        add(DRIVERS)
    add("socket socketpair", errno.EPERM)
    # Memory that no process is charged for once it is unmapped in part.
    unowned = mmap.MAP_SHARED | mmap.MAP_ANONYMOUS
    add("mmap", errno.EPERM, _bits(3, unowned, unowned))
    # Before Linux 6.2, Landlock lets a file be emptied by opening it to read.
    for name, flags in (("open", 1), ("openat", 2)):
        for mode in (os.O_RDONLY, os.O_ACCMODE):
            add(name, errno.EACCES, _bits(flags, os.O_TRUNC | os.O_ACCMODE, os.O_TRUNC | mode))
    add(FILES + MEMORY + PROCESSES + WAITING + FACTS + NARROWING)
    add("clone", when=_bits(0, ESCAPING_CLONES, 0))
    add(SIGNALS, when=None if own_pid is None else {0: own_pid})
    add(SIGNALS, errno.EPERM)
    # Not F_SETOWN, which has the kernel send signals.
    for command in ("DUPFD", "DUPFD_CLOEXEC", "GETFD", "SETFD", "GETFL", "SETFL", "GETLK", "SETLK", "SETLKW"):
        add("fcntl", when={1: getattr(fcntl, f"F_{command}")})
    for request in (termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO, termios.FIONREAD):
        add("ioctl", when={1: request})
    if has_device:
        # Landlock decides which devices take requests, but not which files do.
        for family in FILE_REQUESTS:
            add("ioctl", errno.ENOTTY, _bits(1, 0xFF00, family << 8))
        add("ioctl")
    add("ioctl", errno.ENOTTY)
    for option in (PR_SET_NAME, PR_GET_NAME, PR_SET_NO_NEW_PRIVS):
        add("prctl", when={0: option})
    add("prlimit64", when={0: 0, 2: 0})
    add("prlimit64", when={0: 0, 1: resource.RLIMIT_STACK})
    add("prlimit64", errno.EPERM)
    add(IGNORED, 0)
    return rules
