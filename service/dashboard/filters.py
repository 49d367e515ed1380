"""How the templates write times, sizes, shapes and code."""

import json
import math
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from itertools import zip_longest
from typing import Any, ClassVar

import humanize
import pygments
from markupsafe import Markup, escape
from pygments.formatters import HtmlFormatter
from pygments.lexer import RegexLexer, bygroups
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Keyword, Text

from service.dashboard.advice import in_page_words

# Colouring is slow.
MAX_COLOURED_CHARACTERS = 2**16
LISTING = "listing"
UNITS_OF_TIME = {"h": 3600, "min": 60, "s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9}


class _ListingLexer(RegexLexer):
    """The disassembler's lines, for any machine: an address, a mnemonic and the operands."""

    tokens: ClassVar = {"root": [(r"( *\w+:)( +\S+)(.*\n)", bygroups(Comment, Keyword, Text)), (r".*\n", Comment)]}


def number(value: float) -> str:
    return f"{value:,.0f}"


def percent_of(part: float, whole: float) -> str:
    """Never 100% while some is missing."""
    return f"{math.floor(100 * part / whole)}%" if whole else "\N{EN DASH}"


def unit_of_time(seconds: float) -> tuple[str, float]:
    return next(((unit, size) for unit, size in UNITS_OF_TIME.items() if seconds >= size), ("s", 1))


def duration(seconds: float) -> str:
    unit, size = unit_of_time(seconds)
    return f"{seconds / size:,.{0 if seconds >= 100 * size else 1}f}".removesuffix(".0") + f"\N{NBSP}{unit}"


def moment(seconds: float) -> Markup:
    exact, age = datetime.fromtimestamp(seconds, UTC), time.time() - seconds
    rough = "just now" if 0 <= age < 60 else humanize.naturaltime(exact)
    stamp = exact.isoformat(timespec="seconds")
    return Markup('<time datetime="{}" title="{}">{}</time>').format(stamp, f"{exact:%Y-%m-%d %H:%M:%S} UTC", rough)


def shape(sizes: Sequence[int | str | None] | None, names: Sequence[str | None] | None = None) -> str:
    if sizes is None:
        return "any shape"
    words = (name or ("?" if size is None else str(size)) for size, name in zip_longest(sizes, names or ()))
    return "\N{MULTIPLICATION SIGN}".join(words) or "scalar"


def words(identifier: str) -> str:
    return identifier.replace("_", " ").capitalize()


def coloured(code: str, language: str | None) -> Markup:
    if language is None or len(code) > MAX_COLOURED_CHARACTERS:
        return escape(code)
    lexer = _ListingLexer() if language == LISTING else get_lexer_by_name(language, ensurenl=False)
    return Markup(pygments.highlight(code, lexer, HtmlFormatter(nowrap=True)))


def counted(count: float, noun: str) -> str:
    return f"{number(count)} {noun}{'s' * (count != 1)}"


FILTERS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (coloured, counted, duration, moment, number, percent_of, shape, words)},
    "advice": in_page_words,
    "json": partial(json.dumps, ensure_ascii=False),
    "size": partial(humanize.naturalsize, binary=True),
}
