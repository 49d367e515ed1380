"""The files by which CMake and pkg-config find a bundle, wherever it is unpacked."""

from pathlib import Path

from opforge.manifest import Manifest
from opforge.plugin import Target
from workers.compiler.rendering import template

CMAKE, PKG_CONFIG = map(template, ("Config.cmake", "library.pc"))


def write_configs(manifest: Manifest, target: Target, opens_driver: bool, bundle: Path) -> None:
    facts = dict(manifest) | {"system": target.system, "opens_driver": opens_driver}
    (bundle / f"{manifest.name}Config.cmake").write_text(CMAKE.render(facts))
    (bundle / f"{manifest.name}.pc").write_text(PKG_CONFIG.render(facts))
