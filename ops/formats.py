"""Which formats a set of file names points to. The files themselves are opened only in a build."""

from collections.abc import Sequence

from opforge.plugin import Format, Registry


def formats_named_by(names: Sequence[str], registry: Registry) -> list[Format]:
    def named(endings: tuple[str, ...]) -> bool:
        return any(name.lower().endswith(endings) for name in names)

    formats = registry.formats.values()
    return [each for each in formats if named(each.endings)] or [each for each in formats if named(each.weak_endings)]


def model_stem(names: Sequence[str], kind: Format | None) -> str:
    """What the artifact is named after: the model's main file, or else its zip."""
    endings = (*kind.endings, *kind.weak_endings, ".zip") if kind else (".zip",)
    name = next((name for ending in endings for name in sorted(names) if name.lower().endswith(ending)), min(names))
    return name.rsplit(".", 1)[0]
