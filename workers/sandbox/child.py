"""One build, in a forked child. Its request, log and result are files in its scratch folder."""

import errno
import faulthandler
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from opforge.errors import InputError, OpforgeError
from opforge.plugin import Access
from opforge.specs import ConvertOptions, OpSpec, is_library
from ops.plugins import why_not_runnable
from workers import timing
from workers.artifacts import write_zip
from workers.build import Builder
from workers.sandbox.confinement import Confinement
from workers.sandbox.devices import enter_folder, probe_devices
from workers.sandbox.scratch import Scratch
from workers.sandbox.usage import Allowance
from workers.sandbox.zig_cache import lend_cache

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Child:
    """What each child inherits from the fork server."""

    builder: Builder
    zig_caches: Path
    allowance: Allowance
    confinement: Confinement

    def build(self, scratch: Scratch) -> None:
        move_in(scratch)
        with self.reporting(scratch):
            self._build(scratch)
        scratch.write_stages(timing.seconds)

    @contextmanager
    def reporting(self, scratch: Scratch) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            ours = _as_ours(error, self.allowance)
            log.error("failed: %s", ours, exc_info=not isinstance(error, OpforgeError))
            scratch.write_failure(ours)

    def _build(self, scratch: Scratch) -> None:
        kind, request, file_names = scratch.read_request()
        # Before the confinement, all that is taken from the request is its target, and whether it is run.
        access = Access()
        if is_library(request.get("to")):
            lend_cache(self.builder, self.zig_caches, request["target"], scratch.folder)
            if request.get("verify") is not False or request.get("profile") or request.get("tune"):
                access = self._access_for(request["target"])
        self.confinement.enter(scratch.folder, access)
        self.builder.code_refusal, self.builder.may_bring_code = self._code_refusal(), scratch.code_permit.exists()
        timing.seconds.clear()
        self.builder.winners = scratch.read_winners()
        if kind == "compile":
            self.builder.compile(OpSpec.model_validate(request), scratch.folder)
        else:
            self.builder.convert(ConvertOptions.model_validate(request), scratch.uploads, file_names, scratch.folder)
        if request.get("tune"):
            scratch.write_winners(self.builder.winners)
        with timing.stage("pack"):
            write_zip(scratch.bundle, scratch.archive)

    def _code_refusal(self) -> OpforgeError | None:
        for missing in self.confinement.missing_protections():
            problem = (
                f"TVM code needs a worker whose sandbox is complete, and none took this job. On this one, {missing}"
            )
            return InputError("no_sandbox", problem)
        return None

    def _access_for(self, name: str) -> Access:
        """A device is opened only to a build that will run on it."""
        registry = self.builder.registry
        if not all(map(registry.find_target, name.split("+"))):
            return Access()
        own = registry.target(name.rpartition("+")[2])
        if not (accelerator := registry.accelerator(own)):
            return Access()
        if own.name not in registry.targets:
            probe_devices(registry, accelerator, [own], self.confinement)
        return Access() if why_not_runnable(registry.target(name)) else accelerator.access


def _as_ours(error: Exception, allowance: Allowance) -> OpforgeError:
    if isinstance(error, OpforgeError):
        return error
    number = error.errno if isinstance(error, OSError) else None
    if isinstance(error, MemoryError) or number == errno.ENOMEM:
        return allowance.out_of_memory()
    if number == errno.EFBIG:
        return allowance.out_of_disk()
    if number in (errno.ENOSPC, errno.EDQUOT):
        return OpforgeError("out_of_space", "the worker's disk is full; free some space, and send the job again")
    problem = f"the compiler failed with {type(error).__name__}; the job's log has the cause"
    return OpforgeError("internal_error", problem)


def move_in(scratch: Scratch) -> None:
    enter_folder(scratch.folder)
    with Path(os.devnull).open("rb") as nothing, scratch.log.open("ab") as output:
        for source, stream in ((nothing, 0), (output, 1), (output, 2)):
            os.dup2(source.fileno(), stream)
    faulthandler.enable()
    start = time.time()

    def add_elapsed(record: logging.LogRecord) -> bool:
        record.elapsed = record.created - start
        return True

    logging.basicConfig(format="%(elapsed)7.2f s  %(message)s", level=logging.INFO, force=True)
    logging.root.handlers[0].addFilter(add_elapsed)
