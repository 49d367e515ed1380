"""Look up and manage what a service holds: jobs, artifacts, ops, tokens and projects."""

from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote

from opforge.client.records import Artifact, AuditEvent, Job, Project, Token
from opforge.client.transport import Transport
from opforge.errors import InputError


def route(collection: str, item: Job | Artifact | Token | str, *rest: str) -> str:
    name = item if isinstance(item, str) else item.id
    if not name.strip(".") or "/" in name:
        raise InputError("not_found", f'"{name}" names nothing; GET /{collection} lists them')
    return "/".join(["", collection, quote(name, safe=""), *rest])


class Resources:
    """Lists give the newest first, and fetch their pages as they are read.

    An admin of the whole service gets every project's, unless `project` names one.
    """

    _transport: Transport

    def jobs(self, status: str | None = None, kind: str | None = None, project: str | None = None) -> Iterator[Job]:
        return map(Job.model_validate, self._transport.pages("/jobs", status=status, kind=kind, project=project))

    def job(self, job: Job | str, wait: float = 0) -> Job:
        """As it is now, or once it ends within `wait` seconds."""
        return self._transport.record(Job, "GET", route("jobs", job), params={"wait": wait})

    def log(self, job: Job | str) -> str:
        return self._transport.request("GET", route("jobs", job, "log")).text

    def cancel(self, job: Job | str, *, force: bool = False) -> Job:
        """It goes on if other tokens have asked for it too, unless an admin forces it to end."""
        return self._transport.record(Job, "POST", route("jobs", job, "cancel"), params={"force": force})

    def artifacts(
        self,
        op: str | None = None,
        shapes: Sequence[Sequence[int | None]] = (),
        target: str | None = None,
        project: str | None = None,
    ) -> Iterator[Artifact]:
        shape = [f"[{','.join(map(str, each))}]" for each in shapes]
        found = self._transport.pages("/artifacts", op=op, shape=shape, target=target, project=project)
        return map(Artifact.model_validate, found)

    def artifact(self, artifact_id: str) -> Artifact:
        return self._transport.record(Artifact, "GET", route("artifacts", artifact_id))

    def pin(self, artifact: Artifact | str) -> Artifact:
        return self._transport.record(Artifact, "PUT", route("artifacts", artifact, "pin"))

    def unpin(self, artifact: Artifact | str) -> Artifact:
        return self._transport.record(Artifact, "DELETE", route("artifacts", artifact, "pin"))

    def delete_artifact(self, artifact: Artifact | str) -> None:
        self._transport.request("DELETE", route("artifacts", artifact), repeatable=False)

    def ops(self) -> list[dict[str, Any]]:
        return list(self._transport.pages("/ops"))

    def op(self, name: str) -> dict[str, Any]:
        return self._transport.json("GET", route("ops", name))

    def save_op(self, name: str, source: str) -> dict[str, Any]:
        return self._transport.json("PUT", route("ops", name), json={"source": source})

    def delete_op(self, name: str) -> None:
        self._transport.request("DELETE", route("ops", name), repeatable=False)

    def targets(self) -> list[dict[str, Any]]:
        return list(self._transport.pages("/targets"))

    def formats(self) -> list[dict[str, Any]]:
        return list(self._transport.pages("/formats"))

    def tokens(self, project: str | None = None) -> Iterator[Token]:
        return map(Token.model_validate, self._transport.pages("/tokens", project=project))

    def create_token(
        self, name: str, scopes: Sequence[str], expires_in_days: float | None = None, *, project: str | None = None
    ) -> Token:
        """By default it is of this token's project. A new name makes a project."""
        body = {"name": name, "scopes": list(scopes), "expires_in_days": expires_in_days}
        body |= {} if project is None else {"project": project}
        return self._transport.record(Token, "POST", "/tokens", json=body, repeatable=False)

    def revoke_token(self, token: Token | str, *, force: bool = False) -> None:
        """A project's last admin token needs `force`."""
        self._transport.request("DELETE", route("tokens", token), params={"force": force}, repeatable=False)

    def projects(self) -> list[Project]:
        return list(map(Project.model_validate, self._transport.pages("/projects")))

    def set_quota(self, project: str, size: int | str | None) -> Project:
        """In bytes, or as "50GiB". With None, the project has the service's default."""
        return self._transport.record(Project, "PUT", route("projects", project, "quota"), json={"quota_bytes": size})

    def audit(
        self, action: str | None = None, kind: str | None = None, project: str | None = None
    ) -> Iterator[AuditEvent]:
        """Who made, revoked, pinned or deleted what."""
        return map(
            AuditEvent.model_validate, self._transport.pages("/audit", action=action, kind=kind, project=project)
        )
