"""Add the package and the licence, which lie above this folder in the repository, and inside it in an sdist."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Sources(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        if (root / "opforge").is_dir():
            build_data["force_include"][str(root / "opforge")] = "opforge"
        else:
            above = {"opforge": "opforge", "LICENSE": "opforge/LICENSE"}
            build_data["force_include"] |= {str(root.parent / name): place for name, place in above.items()}
