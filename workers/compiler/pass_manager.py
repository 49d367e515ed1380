"""Run passes in order, and print or verify what each leaves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps

from ops.ir.module import Module
from ops.ir.verifier import InvalidIR
from workers.compiler.compilation import Compilation
from workers.compiler.forms import SOURCE, Form


@dataclass(frozen=True)
class Pass:
    form: Form
    run: Callable[[Compilation], None]
    when: Callable[[Compilation], bool] = lambda compilation: True

    @property
    def name(self) -> str:
        return self.run.__name__.replace("_", "-")


def on_modules(
    form: Form, transform: Callable[[Module], None], only_cpu: bool = False, when: Callable[[Compilation], bool] = bool
) -> Pass:
    def modules(compilation: Compilation) -> list[Module]:
        return [part.module for part in compilation.parts if part.module and not (only_cpu and part.on_device)]

    @wraps(transform)
    def run(compilation: Compilation) -> None:
        for module in modules(compilation):
            transform(module)

    return Pass(form, run, lambda compilation: when(compilation) and bool(modules(compilation)))


def run_passes(passes: Sequence[Pass], compilation: Compilation) -> None:
    _inspect(0, "read", SOURCE, compilation)
    for number, each in enumerate((each for each in passes if each.when(compilation)), 1):
        each.run(compilation)
        _inspect(number, each.name, each.form, compilation)


def _inspect(number: int, name: str, form: Form, compilation: Compilation) -> None:
    if compilation.dumps:
        (folder := compilation.folder / "ir").mkdir(parents=True, exist_ok=True)
        (folder / f"{number:02}-{name}.txt").write_text(form.text(compilation), encoding="utf-8")
    if compilation.verifies:
        try:
            form.verify(compilation)
        except InvalidIR as error:
            raise InvalidIR(f"after {name}: {error}") from None
