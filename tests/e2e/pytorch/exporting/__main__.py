"""python -m tests.e2e.pytorch.exporting FOLDER [PATTERN...]: writes the cases that the folder lacks."""

import importlib
import logging
import sys
import warnings
from fnmatch import fnmatch
from pathlib import Path

import torch

GROUPS = ("programs", "operators", "vision", "transformer_models")


def main(root, patterns):
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    for group in (each for each in GROUPS if any(fnmatch(each, pattern.split("/")[0]) for pattern in patterns)):
        for name, make, decomposes in importlib.import_module(f"{__package__}.{group}").cases():
            folders = [root / group / name, root / group / f"{name}-decomposed"][: 1 + decomposes]
            if folders[0].exists() or not any(fnmatch(f"{group}/{name}", pattern) for pattern in patterns):
                continue
            torch.manual_seed(0)
            try:
                make().write(folders)
            except Exception as error:  # PyTorch does not export everything that it runs.
                if group != "operators":
                    raise
                print(f"not exported: {group}/{name}: {type(error).__name__}: {str(error)[:150]!r}", flush=True)


main(Path(sys.argv[1]), sys.argv[2:] or ["*/*"])
