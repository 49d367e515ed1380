"""Protobuf's text format, read without a schema: each fork of Caffe has fields of its own, and one must not stop us."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.text_format import ParseError, ParseFloat, ParseInteger, Tokenizer

from workers.graph.refusals import bad_file

# A field that is given more than once holds a list. An enum's value is its name.
Message = dict[str, Any]

CLOSERS = {"{": "}", "<": ">"}
BOOLEANS = {"true": True, "True": True, "false": False, "False": False}
MAX_DEPTH = 20


def read_prototxt(path: Path, file: str) -> Message:
    # Comments come in any encoding, and Caffe never decodes them.
    text = path.read_text("utf-8-sig", errors="replace")
    if "\0" in text:
        raise bad_file(file, "is binary or UTF-16, and a prototxt is text; send the net's definition, saved as UTF-8")
    tokens = Tokenizer(text.split("\n"))
    try:
        return _message(tokens, "", 0)
    except ParseError as error:
        where = "ends in the middle of a field" if tokens.AtEnd() else f'has an unexpected "{tokens.token[:40]}"'
        problem = f"{where} at line {error.GetLine()}; check that it is a whole prototxt, and correct that line"
        raise bad_file(file, problem) from None


def _message(tokens: Tokenizer, closer: str, depth: int) -> Message:
    fields: dict[str, list[Any]] = {}
    while not tokens.TryConsume(closer):
        name = tokens.ConsumeIdentifier()
        if tokens.token not in (*CLOSERS, "["):
            tokens.Consume(":")
        fields.setdefault(name, []).extend(_values(tokens, depth))
        if tokens.token in (",", ";"):
            tokens.NextToken()
    return {name: values[0] if len(values) == 1 else values for name, values in fields.items()}


def _values(tokens: Tokenizer, depth: int) -> Iterator[Any]:
    if not tokens.TryConsume("["):
        yield _value(tokens, depth)
    elif not tokens.TryConsume("]"):
        yield _value(tokens, depth)
        while tokens.TryConsume(","):
            yield _value(tokens, depth)
        tokens.Consume("]")


def _value(tokens: Tokenizer, depth: int) -> Any:
    token = tokens.token
    if token in CLOSERS and depth < MAX_DEPTH:
        tokens.NextToken()
        return _message(tokens, CLOSERS[token], depth + 1)
    if token.startswith(('"', "'")):
        return tokens.ConsumeByteString().decode(errors="replace")
    if token[:1].isalpha():
        return BOOLEANS.get(token, tokens.ConsumeIdentifier())
    try:
        is_whole = token.lstrip("+-").isdigit()
        number = ParseInteger(token, is_signed=True, is_long=True) if is_whole else ParseFloat(token)
    except ValueError:
        raise tokens.ParseError("no value") from None  # type: ignore[arg-type]  # The stub is wrong.
    tokens.NextToken()
    return number
