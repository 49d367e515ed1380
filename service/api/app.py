"""The FastAPI application."""

from importlib.metadata import entry_points, version

from fastapi import FastAPI, Response
from sqlalchemy import Engine

from opforge.errors import InputError
from ops.plugins import PLUGIN_GROUP, host_target, load_registry
from service.api import artifacts, audit, builds, catalogue, jobs, metrics, pipelines, projects, status, tokens
from service.api.context import Service
from service.api.errors import handle_errors
from service.api.reference import complete_reference
from service.api.transactions import ShortTransactions
from service.api.watcher import Watcher
from service.broker import celery_app
from service.dashboard.site import add_dashboard
from service.settings import Settings
from service.stopping import Stop
from service.store.jobs import Admission


def create_app(settings: Settings, engine: Engine, stop: Stop | None = None) -> FastAPI:
    registry = load_registry()
    host = settings.host_target or host_target(registry)
    if host not in registry.targets:
        raise InputError("bad_setting", f'OPFORGE_HOST_TARGET is "{host}"; use one of {", ".join(registry.targets)}')
    app = FastAPI(
        title="opforge",
        version=version("opforge"),
        docs_url=None,
        redoc_url=None,
        default_response_class=Response,
        generate_unique_id_function=lambda route: route.name,
    )
    engine = engine.execution_options(admission=Admission(settings.max_waiting_jobs, _plugins_by_use()))
    short, stop = ShortTransactions(engine), stop or Stop()
    watcher = Watcher(short, stop)
    app.state.service = Service(settings, engine, short, celery_app(settings), registry, host, stop, watcher)
    handle_errors(app)
    for module in (builds, pipelines, catalogue, status, metrics, jobs, artifacts, tokens, projects, audit):
        app.include_router(module.router)
    add_dashboard(app)
    complete_reference(app)
    return app


def _plugins_by_use() -> dict[tuple[str, str], str]:
    """The plugin that brings each op, target and format."""
    found: dict[tuple[str, str], str] = {}
    for entry in entry_points(group=PLUGIN_GROUP):
        own = entry.load()
        for key, names in (("op", own.definitions), ("target", own.targets), ("format", own.formats)):
            found |= {(key, name): entry.name for name in names}
    return found
