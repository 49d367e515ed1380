"""The built-in devices: their kernels, schedules and code generators."""
