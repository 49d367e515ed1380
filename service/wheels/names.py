"""A wheel's name, version and platform tag."""

import keyword
import sys

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from opforge.errors import InputError, invalid
from opforge.plugin import Target

# The modules of other Python versions than this one, those that Python runs by itself, and what the wheel relies on.
OTHER_MODULES = """annotationlib compression profiling binhex aifc asynchat asyncore audioop cgi cgitb chunk crypt
distutils imghdr imp lib2to3 mailcap msilib nis nntplib ossaudiodev pipes smtpd sndhdr spwd sunau telnetlib uu xdrlib
test sitecustomize usercustomize"""
NEEDED_PACKAGES = ("numpy", "pip", "setuptools", "opforge")
MAX_VERSION_LENGTH = 100


def distribution_name(name: str) -> str:
    """As file names spell it."""
    spelling = canonicalize_name(name.rstrip("_")).replace("-", "_")
    if keyword.iskeyword(name):
        problem = "is a keyword of Python"
    elif name in sys.stdlib_module_names or name in OTHER_MODULES.split():
        problem = "is one of Python's own modules"
    elif spelling in NEEDED_PACKAGES:
        problem = f"would take the place of the package {spelling}"
    else:
        return spelling
    raise InputError("bad_name", f'the name "{name}" {problem}; for a wheel, build it with "name": "my_{name}"')


def version_of(asked: str | None, target: str, sha256: str) -> str:
    """By default each build has its own, since pip does not install a version that it already has."""
    try:
        if asked is not None and len(asked) > MAX_VERSION_LENGTH:
            raise InvalidVersion
        return str(Version(f"0+{target.replace('+', '.')}.{sha256[:12]}" if asked is None else asked))
    except InvalidVersion:
        raise invalid("bad_request", "version", "must be a version as Python's packages have, such as 1.2.0") from None


def platform_tag(target: Target) -> str:
    """The triple has the oldest system that the library runs on, as in `x86_64-linux-gnu.2.28`."""
    oldest = target.zig_triple.partition(".")[2].replace(".", "_")
    if target.system == "windows":
        return f"win_{target.machine.lower()}"
    if target.system == "macos":
        return f"macosx_{oldest}_{target.machine}"
    if target.system == "linux":
        return f"manylinux_{oldest}_{target.machine}" if oldest else f"linux_{target.machine}"
    problem = f"Python cannot load a library for {target.name}, so it has no wheel"
    raise InputError("no_wheel", f"{problem}; use the bundle's opforge_bundle.mjs, or build it for another target")
