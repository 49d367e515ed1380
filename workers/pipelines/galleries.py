"""Settings that name a faiss index, and the labels of its vectors."""

import pickle
import re
from pathlib import Path
from typing import Annotated, Any

from opforge.steps import from_upload


class _IntegerType:
    """Stands for a NumPy dtype. PaddleClas numbers a gallery with NumPy's integers."""

    def __init__(self, name: str, *_: Any) -> None:
        if name not in ("i4", "i8"):
            raise pickle.UnpicklingError("it holds numbers that are no ids")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[1] != "<":
            raise pickle.UnpicklingError("its ids are big-endian")


class _PlainData(pickle.Unpickler):
    """Imports nothing, so nothing of the file's choosing is called."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("numpy", "dtype"):
            return _IntegerType
        if re.fullmatch(r"numpy\._?core\.multiarray", module) and name == "scalar":
            return lambda _, data: int.from_bytes(data, "little", signed=True)
        raise pickle.UnpicklingError(f"it asks for {module[:50]}.{name[:50]}")


def _labels(path: Path) -> dict[int, str]:
    """Each text is an image's path and its label, with a tab between them, or else spaces."""
    try:
        with path.open("rb") as file:
            texts = _PlainData(file).load()
        return {int(number): text.strip().split("\t" if "\t" in text else None)[1] for number, text in texts.items()}
    except Exception as error:  # A damaged pickle may raise anything.
        problem = f'the file is no pickle of a plain dict such as {{0: "a.jpg\\tcola"}} ({str(error)[:150]})'
        raise ValueError(f"{problem}; make it with `opforge pipeline index`") from None


def _index(path: Path) -> Any:
    import faiss

    # A search of a few vectors gains nothing from threads.
    faiss.omp_set_num_threads(1)
    with path.open("rb") as file:
        read = faiss.read_index_binary if file.read(2) == b"IB" else faiss.read_index
    try:
        return read(str(path))
    except RuntimeError:
        raise ValueError("the file is no faiss index, or is cut short; make it with `opforge pipeline index`") from None


GalleryLabels = Annotated[dict[int, str], from_upload(_labels)]
GalleryIndex = Annotated[Any, from_upload(_index)]
