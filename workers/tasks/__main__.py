"""One Celery worker, as the supervisor starts it. SIGTERM drains it; the end of its standard input stops it at once."""

import logging
import os
import signal
import socket
import sys
import threading
import time
import warnings
from contextlib import suppress
from importlib.metadata import entry_points

from celery import signals
from celery.exceptions import SecurityWarning

from ops.plugins import PLUGIN_GROUP
from service.broker import BUILD_TASK, celery_app
from service.logs import configure_logging
from service.settings import Settings
from service.stopping import Stop
from service.store import clock, workers
from service.store.database import connect
from service.store.errors import STORAGE_FAULTS
from service.store.folders import use_bucket
from service.upkeep import repeat
from workers.sandbox.client import ForkServer
from workers.tasks.pipeline_lane import PipelineLane
from workers.tasks.runner import Overtaker, Runner
from workers.tasks.scratch import has_room, own_folder
from workers.tasks.workplace import Workplace

HEARTBEAT_SECONDS = POLL_SECONDS = 1
OVERTAKER_POLL_SECONDS = 0.2
STARTED_AT = time.monotonic()

log = logging.getLogger("workers.tasks")


def _stop_with_supervisor(stop: Stop) -> None:
    os.read(0, 1)
    was_asked = stop.is_asked
    stop.now()
    if not was_asked:
        os.kill(os.getpid(), signal.SIGTERM)


def _announce(place: Workplace, runner: Runner, live_seconds: float) -> None:
    paused = "draining" if place.stop.is_asked else None if has_room(place.folder) else "out_of_space"
    with place.engine.begin() as connection:
        me = workers.Announcement(
            name=place.name,
            host=socket.gethostname(),
            toolchain=place.fork_server.toolchain,
            missing_protections=place.fork_server.missing_protections,
            started_at=clock.now(connection) - (time.monotonic() - STARTED_AT),
            paused=paused,
            plugins=place.plugins,
            targets=runner.skills.targets,
            admin_jobs_only=runner.skills.admin_jobs_only,
        )
        workers.announce(connection, me, live_seconds)


def _take_messages(place: Workplace, runner: Runner, lane: PipelineLane) -> None:
    # For root, Celery advises an option of its own command, which this is not.
    warnings.filterwarnings("ignore", category=SecurityWarning)
    app = celery_app(place.settings)

    @app.task(name=BUILD_TASK)
    def build(job_id: str) -> None:
        lane.wake()
        runner.on_message()

    signals.setup_logging.connect(lambda **_: None, weak=False)
    signals.worker_shutting_down.connect(lambda **_: place.stop.drain(), weak=False)
    # The solo pool takes no message while it builds, so no job waits behind a long one while another worker is idle.
    alone = {"without_heartbeat": True, "without_gossip": True, "without_mingle": True}
    app.Worker(hostname=place.name, pool="solo", concurrency=1, quiet=True, **alone).start()


def _work(place: Workplace) -> None:
    runner, closing, closed = Runner(place), threading.Event(), threading.Event()
    overtaker, lease = Overtaker(place, runner), place.settings.lease_seconds
    lane = PipelineLane(place, runner)
    for sentence in place.fork_server.missing_protections:
        log.warning("the sandbox is incomplete: %s", sentence)
    if runner.skills.admin_jobs_only:
        advice = "OPFORGE_ALLOW_UNCONFINED_BUILDS=true lets it run any"
        log.warning("this worker runs only the jobs of the service's admins; %s", advice)
    place.patiently(lambda: _announce(place, runner, lease), even_if_full=True)
    log.info("worker %s is ready", place.name, extra={"toolchain": place.fork_server.toolchain})
    heartbeat = repeat(lambda: _announce(place, runner, lease), HEARTBEAT_SECONDS, closed, "the heartbeat")
    pollers = [
        repeat(runner.poll, POLL_SECONDS, closing, "looking for jobs"),
        repeat(overtaker.poll, OVERTAKER_POLL_SECONDS, closing, "looking for short jobs"),
        repeat(lane.poll, 0, closing, "looking for runs of pipelines"),
        repeat(lane.overtake, OVERTAKER_POLL_SECONDS, closing, "looking for runs that are held up"),
    ]
    try:
        _take_messages(place, runner, lane)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        place.stop.drain()
        closing.set()
        for poller in pollers:
            poller.join()
        closed.set()
        heartbeat.join()
        with suppress(*STORAGE_FAULTS):
            _announce(place, runner, 0)
        lane.close()
        place.fork_server.close()
        log.info("worker %s has stopped", place.name)


def main(name: str) -> None:
    settings = Settings()
    configure_logging(settings, worker=name)
    stop = Stop(settings.drain_seconds)
    # Until Celery has put its own handler in place.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    threading.Thread(target=_stop_with_supervisor, args=[stop], daemon=True).start()
    plugins = frozenset(entry_points(group=PLUGIN_GROUP).names)
    with own_folder(settings.home / "scratch") as folder:
        engine, server = connect(settings.database_url), ForkServer(settings.home / "zig-cache", settings.limits)
        use_bucket(engine, settings.blob_url)
        _work(Workplace(name, settings, engine, folder, plugins, stop, server))


if __name__ == "__main__":
    main(sys.argv[1])
