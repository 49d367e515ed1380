"""An artifact's name: the prefix of its symbols, and the stem of its header and libraries."""

import keyword
import re
from functools import lru_cache

from opforge.errors import invalid

MAX_NAME_LENGTH = 64

KEYWORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept const
consteval constexpr constinit continue decltype default delete do double else enum explicit export extern false float
for friend goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private
protected public register requires restrict return short signed sizeof static static_assert struct switch template this
thread_local throw true try typedef typeid typename typeof union unsigned using virtual void volatile while xor
xor_eq"""
# NAME.h would hide one of the C library's headers, or libNAME one of its libraries.
SYSTEM_FILES = """alloca assert complex ctype dirent dlfcn elf endian errno error fcntl features fenv getopt glob
inttypes iso646 limits link locale malloc math memory poll pthread regex sched search semaphore setjmp signal stdalign
stdarg stdatomic stdbool stddef stdint stdio stdlib stdnoreturn string strings tgmath threads time uchar unistd wait
wchar wctype anl atomic c crypt dl gcc gcc_s m mvec nsl resolv rt util"""
# The C library has NAME_create, NAME_destroy or NAME_run.
SYSTEM_PREFIXES = r"(pthread|posix|clnt|svc|auth|xdr)\w*|cnd|epoll|memfd|mtx|sem|thrd|timer|timerfd|tss"
# Harmless as a prefix, but a default name should be usable as an identifier on its own too.
SYSTEM_FUNCTIONS = """abort abs acos asin atan cbrt ceil close cos cosh div erf exit exp exp2 expm1 fabs floor fma fmax
fmin fmod free gamma hypot index log log10 log1p log2 main mod nan open pow printf rand random read remainder remove
rename rint round select sin sinh sqrt system tan tanh trunc write y0 y1"""


def _clashes(name: str) -> bool:
    return name in KEYWORDS.split() or name in SYSTEM_FILES.split() or bool(re.fullmatch(SYSTEM_PREFIXES, name))


@lru_cache
def default_name(source: str, prefix: str) -> str:
    """A name made from an op's or a file's, behind a prefix where it would clash."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", source).strip("_")
    usable = name[:1].isalpha() and not (_clashes(name) or name in SYSTEM_FUNCTIONS.split() or keyword.iskeyword(name))
    return (name if usable else f"{prefix}_{name}")[:MAX_NAME_LENGTH].rstrip("_")


def checked_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or len(name) > MAX_NAME_LENGTH:
        problem = f"must be a letter and up to {MAX_NAME_LENGTH - 1} more letters, digits or underscores"
    elif _clashes(name):
        problem = f'"{name}" clashes with a keyword or the C library'
    else:
        return name
    raise invalid("bad_name", "name", f'{problem}; try "{default_name(name[:100], "my")}"')
