"""What a wheel holds: the bundle's library, weights and manifest, with this version's loader."""

import hashlib
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from opforge import loader
from opforge.errors import InputError
from opforge.manifest import Manifest
from opforge.plugin import Registry
from service.wheels.archive import Archive, Member
from service.wheels.names import distribution_name, platform_tag, version_of
from service.wheels.stubs import stubs_of, summary_of

LOADER = Path(loader.__file__).read_text()
PACKAGE = '''\
{summary!a}

from __future__ import annotations

import os
from pathlib import Path

from . import _loader

__all__ = ["Bundle"]
_FOLDER = Path(__file__).parent


class Bundle(_loader.Bundle):
    """One context of the library. 0 threads means one for each core."""

    def __init__(self, threads: int = 0, *, weights: str | os.PathLike[str] | None = None) -> None:
        # An installer replaces files and never writes over them, so processes can share the library's memory.
        super().__init__(_FOLDER, threads, copy=False, weights=weights)
'''
# A platform tag cannot say which instructions a library needs.
CPU_CHECK = """

if _problem := _loader.why_not_runnable(_FOLDER):
    raise ImportError(f"{__name__}: {_problem}; install a wheel that was built for this machine", name=__name__)
"""
METADATA = """\
Metadata-Version: 2.1
Name: {distribution}
Version: {version}
Summary: Compiled by opforge for {target}
Requires-Python: >=3.10
Requires-Dist: numpy>=1.22
"""
WHEEL = """\
Wheel-Version: 1.0
Generator: opforge
Root-Is-Purelib: false
Tag: {tag}
"""


@dataclass(frozen=True)
class Wheel:
    file_name: str
    # Equal for equal bytes.
    fingerprint: str
    archive: Archive


def has_wheel(manifest: Manifest, registry: Registry) -> bool:
    with suppress(InputError):
        return bool(_names(manifest, registry))
    return False


def wheel_of(
    manifest: Manifest, bundle: zipfile.ZipFile, sha256: str, registry: Registry, asked_version: str | None
) -> Wheel:
    """`sha256` is the bundle's."""
    target, name, (distribution, tag) = str(manifest.target), manifest.name, _names(manifest, registry)
    version = version_of(asked_version, target, sha256)
    about = f"{distribution}-{version}.dist-info"
    # A process that has opened a GPU cannot use it in the children that it forks, so an import must not.
    package = PACKAGE.format(summary=summary_of(manifest)) + ("" if "+" in target else CPU_CHECK)
    texts = {
        f"{name}/__init__.py": package,
        f"{name}/__init__.pyi": stubs_of(manifest),
        f"{name}/_loader.py": LOADER,
        f"{name}/py.typed": "",
        f"{about}/METADATA": METADATA.format(distribution=distribution, version=version, target=target),
        f"{about}/WHEEL": WHEEL.format(tag=tag),
    }
    copied = map(bundle.getinfo, filter(None, (manifest.library, manifest.weights, "manifest.json")))
    members = [Member(f"{name}/{x.filename}", x.file_size, x.CRC, partial(bundle.open, x)) for x in copied]
    members += (Member.of(path, text.encode()) for path, text in texts.items())
    fingerprint = hashlib.sha256(ascii([sha256, texts]).encode()).hexdigest()
    return Wheel(f"{distribution}-{version}-{tag}.whl", fingerprint, Archive(members, f"{about}/RECORD"))


def _names(manifest: Manifest, registry: Registry) -> tuple[str, str]:
    """The distribution's and the tag. It raises the reason why there can be no wheel."""
    if not (manifest.library and manifest.target):
        problem = "this artifact has no library, so it has no wheel"
        raise InputError("no_wheel", f'{problem}; download its bundle, or convert the model with "to": "native"')
    cpu = registry.target(manifest.target.partition("+")[0])
    return distribution_name(manifest.name), f"py3-none-{platform_tag(cpu)}"
