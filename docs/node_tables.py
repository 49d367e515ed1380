"""Write formats/nodes.md from the registries. `make docs` runs this."""

import textwrap
from pathlib import Path

from ops.catalogue import describe_formats
from ops.plugins import load_registry

PAGE = Path(__file__).parent / "formats" / "nodes.md"
OPENING = """# Node types

`make docs` writes this page from the registries, and `GET /formats` gives the same lists with your plugins' types too.
A node of a listed type is still refused if it has an attribute that we do not honour.
[`to: check`](../models.md#checking-a-model) answers for one model.

ONNX's list is for native builds. An export takes any node that its opset can express and its runtime loads.
"""


def page() -> str:
    sections = [OPENING]
    for kind in describe_formats(load_registry()):
        names = textwrap.fill(", ".join(f"`{name}`" for name in kind["nodes"]), 120, break_on_hyphens=False)
        sections.append(f"## [{kind['name']}]({kind['name']}.md): {len(kind['nodes'])} types\n\n{names}\n")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page())
