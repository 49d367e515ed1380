"""Build a project's bundles side by side. Nothing on disk changes until all of them are built and checked."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opforge.client.api import Client, deadline_of, left_until
from opforge.client.errors import CheckFailed, merged
from opforge.client.folders import drafted, remove_bundle
from opforge.client.records import Job
from opforge.client.uploads import Uploads
from opforge.errors import InputError, OpforgeError
from opforge.project.config import Entry, Project
from opforge.project.lock import Locked, read_lock, request_difference, request_hash, write_lock


@dataclass(frozen=True)
class Outcome:
    """A tuned build has no `locked`."""

    key: str
    output: Path
    job: Job
    locked: Locked | None
    is_changed: bool


def build(
    client: Client, project: Project, entries: Sequence[Entry], is_locked: bool, force: bool, timeout: float | None
) -> list[Outcome]:
    before = read_lock(project.lock)
    stale = sorted(before.keys() - {entry.key for entry in project.entries})
    with ExitStack() as stack:
        uploads = {sent: stack.enter_context(Uploads(*sent)) for sent in {each.sent for each in entries if each.files}}
        requests = {entry.key: request_hash(entry, uploads.get(entry.sent)) for entry in entries}
        if is_locked:
            _refuse_tuning(entries)
            differences = {key: request_difference(request, before.get(key)) for key, request in requests.items()}
            _require_same(project, differences | dict.fromkeys(stale, f"it is no longer in {project.path.name}"))
        jobs = _built(client, entries, uploads, timeout)
        drafts, outcomes = [], []
        for entry in entries:
            key, artifact = entry.key, client.artifact_of(jobs[entry.key])
            with client.open(artifact) as bundle:
                drafts.append(draft := stack.enter_context(drafted(bundle, project.output / key)))
            draft.check(force)
            locked = None if entry.request.get("tune") else Locked.of(requests[key], artifact.manifest, draft.hashes)
            outcomes.append(Outcome(key, draft.folder, jobs[key], locked, locked != before.get(key)))
        if is_locked:
            _require_same(project, {o.key: o.locked.difference(before[o.key]) for o in outcomes if o.locked})
        for draft in drafts:
            draft.install()
    for key in stale:
        remove_bundle(project.output / key)
        with suppress(OSError):
            (project.output / key).parent.rmdir()
    after = {key: each for key, each in before.items() if key not in stale} | {o.key: o.locked for o in outcomes}
    if (kept := {key: each for key, each in after.items() if each}) != before:
        write_lock(project.lock, kept)
    return outcomes


def _built(
    client: Client, entries: Sequence[Entry], uploads: Mapping[Any, Uploads], timeout: float | None
) -> dict[str, Job]:
    """All are sent before any is waited for."""
    jobs: dict[str, Job] = {}
    errors: dict[str, OpforgeError] = {}
    deadline = deadline_of(timeout)
    for entry in entries:
        with _noting(errors, entry.key):
            files, request = uploads.get(entry.sent), entry.request
            jobs[entry.key] = client.submit_convert(files, request) if files else client.submit_compile(request)
    for key, job in jobs.items():
        with _noting(errors, key):
            jobs[key] = client.wait(job, timeout=left_until(deadline), label=key)
    if errors:
        raise merged(errors)
    return jobs


@contextmanager
def _noting(errors: dict[str, OpforgeError], key: str) -> Iterator[None]:
    """A failure of this one build. Any other, such as a service that is down, would only repeat."""
    try:
        yield
    except OpforgeError as error:
        if not (isinstance(error, InputError) or error.status == 403 or "job" in error.details):
            raise
        errors[key] = error


def _refuse_tuning(entries: Sequence[Entry]) -> None:
    for entry in (entry for entry in entries if entry.request.get("tune")):
        problem = f"{entry.key} is tuned by timing, so it cannot be locked"
        raise InputError("not_lockable", f'{problem}; remove its "tune", or name only the others on the command line')


def _require_same(project: Project, causes: Mapping[str, str | None]) -> None:
    if found := {key: cause for key, cause in causes.items() if cause}:
        state = "does not match" if project.lock.exists() else "is missing"
        heading = f"{project.lock} {state}; if that is as meant, run `opforge build` and commit the lock"
        lines = (f"{key}: {cause}" for key, cause in found.items())
        raise CheckFailed("lock_differs", "\n  ".join([heading, *lines]), {"differences": found})
