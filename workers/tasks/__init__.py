"""The Celery worker: the only part of `workers` that sees the store and the settings."""
