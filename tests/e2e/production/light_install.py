"""A machine that has only what the client declares, and a git repository to install it from, without a network."""

import os
import shutil
import subprocess
import sys
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[3]


def _needed(requirements):
    found, pending = {}, list(map(Requirement, requirements))
    while pending:
        wanted = pending.pop()
        if wanted.marker is None or wanted.marker.evaluate({"extra": ""}):
            package = distribution(wanted.name)
            if found.setdefault(package.name, package) is package:
                pending += map(Requirement, package.requires or ())
    return found.values()


def new_machine(folder):
    """The environment of a shell on it."""
    venv.create(folder, symlinks=True)
    site = next(folder.glob("lib/*/site-packages"))
    declared = tomllib.loads((ROOT / "client" / "pyproject.toml").read_text())
    for package in _needed(["pip", *declared["build-system"]["requires"], *declared["project"]["dependencies"]]):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            (site / top).symlink_to(package.locate_file(top))
    (folder / "bin" / "pip").write_text(f'#!/bin/sh\nexec "{folder}/bin/python" -m pip "$@"\n')
    (folder / "bin" / "pip").chmod(0o755)
    # pip reads this one backwards: 0 turns isolation off.
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    paths = [each for each in os.environ["PATH"].split(os.pathsep) if Path(each) != Path(sys.executable).parent]
    return offline | {"PATH": os.pathsep.join([str(folder / "bin"), *paths]), "HOME": str(folder), "CI": "true"}


def new_repository(folder):
    """Its URL and tag. It has the working tree's client."""
    for name in ("opforge", "client"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("LICENSE", "pyproject.toml", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    settings = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    for step in ("init", "add .", "commit -m test", "tag v1"):
        subprocess.run([*git, *step.split()], cwd=folder, env=settings, check=True, capture_output=True)
    return f"{folder.as_uri()}@v1"
