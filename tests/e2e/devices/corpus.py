"""The conformance script, with each bundle run under its target's emulator.

python -m tests.e2e.devices.corpus ../shared/conformance.py --url URL --token TOKEN --target aarch64 ../shared/corpus
"""

import importlib
import sys
import tempfile
from functools import partial
from pathlib import Path

from opforge.manifest import Manifest
from ops.plugins import load_registry
from workers.verification.libraries import guarded_library


def run_bundle(zig_cache, kind, folder, inputs):
    manifest = Manifest.model_validate_json((folder / "manifest.json").read_text())
    manifest.request["verify"] = {"required": True}  # However long the emulator takes.
    with guarded_library(folder, manifest, load_registry().target(manifest.target), zig_cache) as run:
        return run(inputs)


if __name__ == "__main__":
    script = Path(sys.argv.pop(1))
    sys.path.append(str(script.parent))
    conformance = importlib.import_module(script.stem)
    load_registry()
    with tempfile.TemporaryDirectory() as cache:
        conformance.run_bundle, conformance.RUN_SECONDS = partial(run_bundle, Path(cache)), 3600
        sys.exit(conformance.main())
