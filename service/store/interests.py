"""Cancelling. Equal requests share a job, so it ends only when the last token that asked for it withdraws."""

from sqlalchemy import Connection, func, select, update

from service.store import jobs
from service.store.audit import Actor
from service.store.models import Interest, Job, Token
from service.store.projects import within


def lock_under_way(connection: Connection, project: str, job_id: str) -> bool:
    """False if there is no such job under way. The lock keeps others from joining it meanwhile."""
    which = (Job.id == job_id, within(Job.project, project), Job.status.in_(jobs.UNDER_WAY))
    return connection.execute(update(Job).where(*which).values(attempts=Job.attempts)).rowcount > 0


def has_asked(connection: Connection, job_id: str, actor: Actor) -> bool:
    """Even if it has withdrawn since, so that a cancel can be sent twice."""
    asked = select(Interest.job_id).filter_by(job_id=job_id, token_id=actor.token_id or "")
    return connection.scalar(asked) is not None


def withdraw(connection: Connection, job_id: str, actor: Actor) -> int:
    """How many tokens still want the job. Revoked ones do not count."""
    own = update(Interest).filter_by(job_id=job_id, token_id=actor.token_id or "", withdrawn=False)
    is_news = connection.execute(own.values(withdrawn=True)).rowcount > 0
    others = select(func.count()).select_from(Interest).outerjoin(Token, Token.id == Interest.token_id)
    left = connection.scalar(others.where(Interest.job_id == job_id, ~Interest.withdrawn, Token.revoked_at.is_(None)))
    if not left:
        jobs.cancel(connection, Job.id == job_id, actor)
    elif is_news:
        jobs.append_log(connection, job_id, f"{actor.name} has withdrawn, and the job goes on for the others\n")
    return left or 0
