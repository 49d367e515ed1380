"""What the service can do."""

from typing import Any

from fastapi import APIRouter, Response

from ops.catalogue import describe_formats, describe_ops, describe_targets
from service.api import schemas
from service.api.context import Reader, Service
from service.api.errors import json_reply
from service.api.reference import (
    replies,
)
from service.api.saved_ops import router as saved_ops_router
from service.api.saved_ops import saved_op_view
from service.store import saved_ops, workers
from service.store.routing import Skills

router = APIRouter(tags=["catalogue"])
router.include_router(saved_ops_router)


@router.get("/ops", responses=replies(schemas.page_of(schemas.Op)))
def list_ops(caller: Reader) -> Response:
    with caller.service.engine.connect() as connection:
        saved = list(map(saved_op_view, saved_ops.every(connection, caller.project)))
    items = sorted(describe_ops(caller.service.registry) + saved, key=lambda entry: entry["name"])
    return json_reply({"items": items, "next": None})


@router.get("/targets", responses=replies(schemas.page_of(schemas.Target)))
def list_targets(caller: Reader) -> Response:
    return json_reply({"items": target_views(caller.service), "next": None})


def target_views(service: Service) -> list[dict[str, Any]]:
    with service.engine.connect() as connection:
        takers = workers.takers(connection)
    targets = describe_targets(service.registry, service.host_target)
    return [each | _served_by(takers, each["name"]) for each in targets]


def _served_by(takers: list[Skills], target: str) -> dict[str, Any]:
    abilities = [each.targets[target] for each in takers if target in each.targets]
    counts = {way: sum(each.runs == way for each in abilities) for way in ("native", "emulated")}
    best = next((way for way, count in counts.items() if count), None)
    nearest = max(abilities, key=lambda each: each.builds, default=None)
    reason = None if best else nearest.reason if nearest else "no live worker has this target"
    return {"workers": {"build": sum(each.builds for each in abilities), **counts}, "runs": best, "reason": reason}


@router.get("/formats", responses=replies(schemas.page_of(schemas.Format)))
def list_formats(caller: Reader) -> Response:
    return json_reply({"items": describe_formats(caller.service.registry), "next": None})
