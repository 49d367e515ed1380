"""Read the entries of a Huawei ATC `--singleop` file as op specs."""

from opforge.singleop import indexing, ops, products
from opforge.singleop.entries import Entry, is_entry
from opforge.singleop.rules import RULES, as_spec

__all__ = ["RULES", "Entry", "as_spec", "indexing", "is_entry", "ops", "products"]
