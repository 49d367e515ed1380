"""Failures that pass, so that the same request may succeed later."""

import errno
from typing import Any

from sqlalchemy import exc

from opforge.errors import OpforgeError


class TryLater(OpforgeError):
    def __init__(self, status: int, code: str, message: str, seconds: int, **details: Any) -> None:
        super().__init__(code, message, details)
        self.status, self.headers = status, {"Retry-After": str(seconds)}


class StoreFault(TryLater):
    """The object store is down, full, or refuses us."""

    def __init__(self, cause: str, is_full: bool = False, may_be_starting: bool = False) -> None:
        status, code, seconds = (507, "out_of_space", 60) if is_full else (503, "store_unavailable", 5)
        super().__init__(status, code, f"the object store failed: {cause}", seconds)
        self.cause, self.may_be_starting = cause, may_be_starting


class WrongStore(TryLater):
    """The bytes lie where this process does not look. Only its text, which is for the log, names the place."""

    def __init__(self, fault: str, text: str) -> None:
        problem = f"stored bytes lie in an object store, but OPFORGE_BLOB_URL {fault}"
        super().__init__(503, "wrong_store", f"{problem}; an admin can run `opforge storage status` to see where", 60)
        self._text = text

    def __str__(self) -> str:
        return self._text


# The database, or the object store that holds its bytes, is down, read-only, full or overloaded.
STORAGE_FAULTS = (exc.OperationalError, exc.InterfaceError, exc.TimeoutError, StoreFault)


def is_out_of_space(error: BaseException) -> bool:
    if isinstance(error, StoreFault):
        return error.code == "out_of_space"
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    cause = getattr(error, "orig", None)
    return getattr(cause, "sqlite_errorname", "") == "SQLITE_FULL" or getattr(cause, "sqlstate", "") == "53100"


def cause_of(error: BaseException) -> str:
    """In one line, without the statement."""
    return " ".join(str(getattr(error, "orig", error)).split())
