"""The database: the one place where jobs, artifacts and their bytes live."""
