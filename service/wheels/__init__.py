"""A bundle as a Python wheel. It is made as it is downloaded, so it takes no room, and older bundles have one too."""
