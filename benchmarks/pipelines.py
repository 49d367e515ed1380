"""Warm OCR through HTTP against RapidOCR in this process, and the service's memory over a short and a long video."""

import os
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from benchmarks import harness
from benchmarks.memory import status_bytes
from benchmarks.model_cases import CORPUS
from benchmarks.ocr_cases import LINES, Models, encoded, page, run, warm_up
from tests.support.running import Server, descendants

# Width, height, lines, and the size of their letters.
PAGES = ((480, 256, 3, 34), (704, 960, 11, 30))
TURNS, REST_SECONDS, SAMPLE_SECONDS = 15, 0.05, 0.1
FRAME_COUNTS = (100, 1000)


def _model_sets() -> Iterator[tuple[str, Models]]:
    yield "PP-OCRv6 small", Models()
    if CORPUS.exists():
        cases = (sorted((CORPUS / "paddle" / f"net_ppocr_v4_{part}").glob("model.*")) for part in ("det", "rec"))
        detector, recogniser = (harness.convert(files, to="onnx") / "model.onnx" for files in cases)
        yield "PP-OCRv4", Models(detector, recogniser, CORPUS / "pipelines" / "ocr" / "ppocr_keys_v1.txt")


def _compare(server: Server, name: str, models: Models, threads: int) -> Iterator[float]:
    pipeline_id, peer = models.store(server.http, threads), models.in_rapidocr(threads)
    cv2.setNumThreads(threads)
    for width, height, count, size in PAGES:
        image = encoded(page(width, height, LINES[:count], size))
        (record,) = warm_up(server.http, pipeline_id, "page.png", image)
        assert set(record["engines"].values()) == {"native"}, record["engines"]
        read = [[text.replace(" ", "") for text in texts] for texts in (record["rec_text"], peer(image).txts)]
        assert read[0] == read[1], read
        runs = partial(run, server.http, pipeline_id, "page.png", image), partial(peer, image)
        ours, theirs = map(statistics.median, zip(*(map(_seconds, runs) for _ in range(TURNS)), strict=True))
        cells = f"{ours * 1e3:.0f}", f"{theirs * 1e3:.0f}", f"{theirs / ours:.2f}"
        harness.print_row(name, f"{width}x{height}, {count} lines", threads, *cells)
        yield theirs / ours


def _seconds(work: harness.Run) -> float:
    time.sleep(REST_SECONDS)  # For the other's threads to stop spinning.
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _video(path: Path, frames: int) -> bytes:
    """A word that drifts to and fro."""
    still = np.asarray(page(256, 96, ["Total"], 32))
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 25, still.shape[1::-1])
    for number in range(frames):
        writer.write(np.roll(still, number % 100, axis=1))
    writer.release()
    return path.read_bytes()


def _peak_bytes(server: Server, work: harness.Run) -> int:
    """Of all the service's processes together, less the files that they map."""
    thread, peak = threading.Thread(target=work), 0
    thread.start()
    while thread.is_alive():
        with suppress(OSError):  # A process ended in between.
            processes = (server.process.pid, *descendants(server.process.pid))
            peak = max(peak, sum(status_bytes(pid, "RssAnon") for pid in processes))
        thread.join(SAMPLE_SECONDS)
    return peak


def _memory(server: Server) -> None:
    pipeline_id, path = Models().store(server.http), server.home / "video.mp4"
    warm_up(server.http, pipeline_id, path.name, _video(path, 3))

    def read(video: bytes, counts: list[int]) -> None:
        counts.append(
            sum(record["rec_text"] == ["Total"] for record in run(server.http, pipeline_id, path.name, video))
        )

    harness.print_header("OCR on a video", "frames", "read right", "the service's peak, in MiB")
    for frames in FRAME_COUNTS:
        counts: list[int] = []
        peak = _peak_bytes(server, partial(read, _video(path, frames), counts))
        harness.print_row(frames, counts[0], f"{peak / 2**20:.1f}")


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder), OPFORGE_WARM_PIPELINES=1, OPFORGE_HOST_TARGET=harness.target()) as server,
    ):
        harness.print_header("Warm OCR, in milliseconds", "models", "page", "threads", "opforge", "RapidOCR", "ratio")
        ratios = [
            ratio
            for name, models in _model_sets()
            for threads in sorted({1, min(len(os.sched_getaffinity(0)), 4)})
            for ratio in _compare(server, name, models, threads)
        ]
        print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}x; the least is {min(ratios):.2f}x.")
        _memory(server)
