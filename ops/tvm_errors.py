"""What TVM's exceptions say."""

import re

MAX_CAUSE = 600


def cause_of(error: BaseException) -> str:
    """In one line, without the C++ condition that failed, or the listing of the IR."""
    text = str(error)
    text = text.rpartition("Error message:")[2] if "Error message:" in text else text
    said = re.sub(r"^Check failed: .*? is false: ?", "", text, flags=re.DOTALL).strip() or text
    return " ".join(said.split())[:MAX_CAUSE]
