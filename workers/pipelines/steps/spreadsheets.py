"""The HTML of tables as a workbook."""

import io
import mimetypes
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from html.parser import HTMLParser
from itertools import count, product

# XML cannot hold these.
UNWRITABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
MAX_SPAN = 999


@dataclass
class Cell:
    height: int
    width: int
    text: str = ""


class _Rows(HTMLParser):
    def __init__(self, html: str) -> None:
        super().__init__()
        self.rows: list[list[Cell]] = []
        self._is_in_row = self._is_in_cell = False
        self.feed(html)
        self.close()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "tr" or (tag == "td" and not self._is_in_row):
            self.rows.append([])
            self._is_in_row, self._is_in_cell = True, False
        if tag == "td":
            spans = (dict(attrs).get(name) or "" for name in ("rowspan", "colspan"))
            height, width = (min(max(int(span), 1), MAX_SPAN) if span.isdecimal() else 1 for span in spans)
            self.rows[-1].append(Cell(height, width))
            self._is_in_cell = True

    def handle_endtag(self, tag: str) -> None:
        self._is_in_row &= tag != "tr"
        self._is_in_cell &= tag not in ("tr", "td")

    def handle_data(self, data: str) -> None:
        if self._is_in_cell:
            self.rows[-1][-1].text += data


def _placed(rows: list[list[Cell]]) -> Iterator[tuple[int, int, Cell]]:
    """With its row and column, from 1. A span ends at the last row and at another span, as Excel refuses overlaps."""
    taken: set[tuple[int, int]] = set()
    for top, row in enumerate(rows, 1):
        left = 1
        for cell in row:
            left = next(column for column in count(left) if (top, column) not in taken)
            width = next((n for n in range(cell.width) if (top, left + n) in taken), cell.width)
            height = min(cell.height, len(rows) - top + 1)
            taken.update(product(range(top, top + height), range(left, left + width)))
            yield top, left, Cell(height, width, cell.text)


def workbook_of(tables: Mapping[str, str]) -> bytes:
    """A sheet of each name. Every cell is text, even one that reads as a formula or a number."""
    # Importing openpyxl would read the host's lists of media types. It needs none, and the sandbox has none to read.
    mimetypes.knownfiles.clear()
    from openpyxl import Workbook

    book = Workbook()
    book.remove(book.worksheets[0])
    for name, html in tables.items():
        sheet = book.create_sheet(name)
        for top, left, cell in _placed(_Rows(html).rows):
            if cell.text:
                written = sheet.cell(top, left, UNWRITABLE.sub("", cell.text))
                # The format keeps it text when it is edited.
                written.data_type, written.number_format = "s", "@"
            if cell.height * cell.width > 1:
                sheet.merge_cells(None, top, left, top + cell.height - 1, left + cell.width - 1)
    book.save(data := io.BytesIO())
    return data.getvalue()
