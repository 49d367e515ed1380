"""A refusal says where in the source it arose, what is wrong there, and the fix."""

import ast
from dataclasses import dataclass

from opforge.errors import InputError, nearest


class Refusal(Exception):
    """The interpreter adds the `node` at fault, and the calls that led to it."""

    def __init__(self, problem: str, node: ast.AST | None = None, code: str = "bad_source") -> None:
        super().__init__(problem)
        self.problem, self.node, self.code = problem, node, code
        self.calls: list[ast.AST] = []


class NotStatic(Refusal):
    """A value was needed that is known only when the op runs. Unrolling a generator may make it known."""


def suggestion(name: str, choices: set[str], otherwise: str) -> str:
    guesses = nearest(name, choices)
    return f"did you mean {' or '.join(guesses[:2])}? If not, {otherwise}" if guesses else otherwise


@dataclass(frozen=True)
class Text:
    """A source, less the `margin` that all its lines were indented by. Errors call it by its `label`."""

    label: str
    lines: tuple[str, ...]
    margin: int = 0

    def error(self, line: int, column: int, problem: str, code: str = "bad_source") -> InputError:
        """Both count from 1."""
        column += self.margin
        details = {"field": self.label, "line": line, "column": column, "text": self._line(line).strip()[:200]}
        return InputError(code, f"{self.label}, line {line}, column {column}: {problem}", details)

    def located(self, refusal: Refusal) -> InputError:
        line, offset = getattr(refusal.node, "lineno", 1), getattr(refusal.node, "col_offset", 0)
        callers = dict.fromkeys(str(number) for call in refusal.calls if (number := getattr(call, "lineno", 0)) != line)
        problem = refusal.problem + (f" (called from line {', '.join(list(callers)[:4])})" if callers else "")
        # Python counts bytes.
        return self.error(line, len(self._line(line).encode()[:offset].decode()) + 1, problem, refusal.code)

    def _line(self, number: int) -> str:
        return "".join(self.lines[number - 1 : number])
