"""Path and query parameters that several routes take."""

from typing import Annotated

from fastapi import Query
from pydantic import AfterValidator


def _storable(text: str) -> str:
    """PostgreSQL refuses NUL. No stored name has one, so its stand-in matches nothing."""
    return text.replace("\0", "\ufffd")


Text = Annotated[str, AfterValidator(_storable)]
WAIT_HELP = "Hold the reply until the job ends, for up to this many seconds."
Wait = Annotated[float, Query(ge=0, le=300, description=WAIT_HELP)]
Cursor = Annotated[Text | None, Query(description="The `next` of the page before.")]
PageSize = Annotated[int, Query(ge=1, le=1000)]
DEFAULT_PAGE_SIZE = 50
