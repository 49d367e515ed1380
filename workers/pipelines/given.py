"""The values that a run gives beside its images."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from opforge.pipelines.files import segments_of
from workers.pipelines.images import Frame

PLACE = ("fn", "frame_id")


class Given:
    """An entry is for the images whose names end with its `fn`, and for its `frame_id`. Without one, it is for all."""

    def __init__(self, entries: Sequence[Mapping[str, Any]] = ()) -> None:
        self._values = defaultdict[tuple[tuple[str, ...], int | None], dict[str, Any]](dict)
        for entry in entries:
            place = tuple(segments_of(entry.get("fn") or "")), entry.get("frame_id")
            self._values[place] |= {key: value for key, value in entry.items() if key not in PLACE}
        self.keys = sorted(set().union(*self._values.values()))
        self._unused = dict.fromkeys(place for place in self._values if place != ((), None))

    def of(self, frame: Frame) -> dict[str, Any]:
        """The entry that says most of where it belongs wins."""
        name, values = tuple(segments_of(frame.name)), dict[str, Any]()
        for start in reversed(range(len(name) + 1)):
            for number in (None, frame.number):
                values |= self._values.get((name[start:], number), {})
                self._unused.pop((name[start:], number), None)
        return values

    def unused(self) -> list[dict[str, Any]]:
        """The place of each entry that no frame has matched so far."""
        places = (zip(PLACE, ("/".join(name) or None, number), strict=True) for name, number in self._unused)
        return [{key: value for key, value in place if value is not None} for place in places]
