"""A small pipeline, and requests for it."""

from tests.workers.pipelines.loading import COLOUR_CONFIG, COLOUR_FILES


def store(http, config=COLOUR_CONFIG, files=COLOUR_FILES):
    parts = [("files", each) for each in files.items()]
    return http.post("/pipelines", files=[("config", ("colours.yml", config.encode())), *parts])
