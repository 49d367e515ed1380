"""Failures that pass, so that the same request may succeed later."""

import errno
from typing import Any

from sqlalchemy import exc

from opforge.errors import OpforgeError

# The database is down, read-only, full or overloaded.
DATABASE_FAULTS = (exc.OperationalError, exc.InterfaceError, exc.TimeoutError)


class TryLater(OpforgeError):
    def __init__(self, status: int, code: str, message: str, seconds: int, **details: Any) -> None:
        super().__init__(code, message, details)
        self.status, self.headers = status, {"Retry-After": str(seconds)}


def is_out_of_space(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    cause = getattr(error, "orig", None)
    return getattr(cause, "sqlite_errorname", "") == "SQLITE_FULL" or getattr(cause, "sqlstate", "") == "53100"


def cause_of(error: BaseException) -> str:
    """In one line, without the statement."""
    return " ".join(str(getattr(error, "orig", error)).split())
