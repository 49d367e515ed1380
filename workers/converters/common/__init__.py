"""What the readers and the mappings of all formats share."""
