"""Alembic's migrations. `opforge serve` and `opforge worker` apply them."""
