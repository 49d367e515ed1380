"""The winners of tuning, which a project's later tuned builds on the same CPU and toolchain reuse."""

from collections.abc import Mapping

from sqlalchemy import Connection, select

from opforge.manifest import Winner
from service.store.database import upsert
from service.store.models import TunedSchedule


def known(connection: Connection, project: str, cpu: str, toolchain: str) -> dict[str, Winner]:
    rows = connection.execute(select(TunedSchedule).filter_by(project=project, cpu=cpu, toolchain=toolchain))
    return {row.layer: Winner.model_validate(row, from_attributes=True) for row in rows}


def save(connection: Connection, project: str, cpu: str, toolchain: str, winners: Mapping[str, Winner]) -> None:
    """A final winner stays. Rows go in order, so that two workers cannot deadlock."""
    for layer, winner in sorted(winners.items()):
        which = {"project": project, "cpu": cpu, "toolchain": toolchain, "layer": layer}
        row, key = upsert(connection, TunedSchedule).values(**which, **dict(winner)), list(which)
        connection.execute(row.on_conflict_do_update(index_elements=key, set_=dict(winner), where=~TunedSchedule.final))
