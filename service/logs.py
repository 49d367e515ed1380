"""The log: lines of text on a terminal, and otherwise one JSON object a line."""

import logging
import sys

from pythonjsonlogger.json import JsonFormatter

from service.settings import Settings


def configure_logging(settings: Settings, **fields: str) -> None:
    """Every JSON line gets `fields`, besides the `extra` of its call."""
    handler = logging.StreamHandler()
    if (settings.log_format or ("text" if sys.stderr.isatty() else "json")) == "text":
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    else:
        names = {"levelname": "level", "name": "logger", "process": "pid"}
        formatter = JsonFormatter([*names, "message"], rename_fields=names, static_fields=fields, timestamp="time")
        handler.setFormatter(formatter)
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    # Libraries say little, as their details may hold URLs with passwords.
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), force=True)
    logging.captureWarnings(True)
    for package in ("service", "workers"):
        logging.getLogger(package).setLevel(level)
