"""The images in a run's uploads, one at a time, as RGB."""

import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePosixPath

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from opforge.errors import InputError, invalid
from opforge.specs import Limits
from workers.converters.common.uploads import unpack

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM")
HEAD_BYTES = 512
# By their first bytes, as FFmpeg also reads playlists and text. These two state how many frames they have.
COUNTED_VIDEO = rb"....(ftyp(?!hei|hev|mif1|msf1)|moov|mdat|wide|free)|RIFF....AVI "
VIDEO = COUNTED_VIDEO + rb"|\x1aE\xdf\xa3|FLV\x01|0&\xb2u|\0\0\x01[\xba\xb3]|OggS|G.{187}G.{187}G"
# An edit in a video may hide some of the frames that it counts.
COMPLETE_SHARE = 0.9
CLUTTER = ("thumbs.db", "desktop.ini")
LIGHT = 200


@dataclass(frozen=True)
class Frame:
    """An image, a page or a frame of a video; or why there is none."""

    name: str
    content: np.ndarray | InputError
    number: int | None = None
    is_photo: bool = False
    frames_a_second: float | None = None
    video: "Video | None" = None


@dataclass(frozen=True)
class Video:
    """A file's frames, which are read anew each time that they are gone through."""

    name: str
    path: Path
    limits: Limits

    def __iter__(self) -> Iterator[np.ndarray]:
        for frame in _Reader(self.limits).frames({self.name: self.path}.items()):
            if isinstance(frame.content, InputError):
                raise frame.content
            yield frame.content


def read_frames(
    files: Sequence[tuple[str, Path]], scratch: Path, limits: Limits, whole_videos: bool = False
) -> Iterator[Frame]:
    """With `whole_videos`, a file gives its first frame alone, and that has its `video`."""
    reader = _Reader(limits)
    every = [each for name, path in files for each in reader.unzipped(name, path, scratch).items()]
    yield from reader.frames(every, whole_videos)


def _unreadable(problem: str) -> InputError:
    """Its record has the name."""
    return InputError("bad_image", f"the file {problem}")


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


class _Reader:
    def __init__(self, limits: Limits) -> None:
        self._limits, self._count = limits, 0
        # The limit on pixels is ours.
        Image.MAX_IMAGE_PIXELS = None

    def frames(self, every: Collection[tuple[str, Path | InputError]], whole_videos: bool = False) -> Iterator[Frame]:
        self._expect(len(every))
        for name, path in every:
            try:
                if isinstance(path, InputError):
                    raise path
                for frame in self._of_file(name, path):
                    self._expect(1)
                    self._count += 1
                    if whole_videos:
                        yield Frame(name, frame.content, None, frame.is_photo, video=Video(name, path, self._limits))
                        break
                    yield frame
            except InputError as error:
                if error.details.get("field") == "files":
                    raise
                yield Frame(name, error)

    def _expect(self, more: float) -> None:
        if self._count + more > self._limits.max_frames:
            problem = f"there are over {self._limits.max_frames} images and frames"
            raise invalid("too_large", "files", f"{problem}; send fewer, or raise OPFORGE_MAX_FRAMES")

    def unzipped(self, name: str, path: Path, scratch: Path) -> Mapping[str, Path | InputError]:
        if not (name.lower().endswith(".zip") or _head(path).startswith(b"PK\x03\x04")):
            return {name: path}
        (folder := scratch / f"zip-{path.name}").mkdir()
        shown = PurePosixPath(name).name[-60:].removesuffix(".zip") + ".zip"
        path.rename(folder / shown)
        try:
            members = unpack(folder, [shown], folder, self._limits).paths
        except InputError as error:
            if error.code == "too_large":
                raise
            return {name: InputError("bad_image", error.message)}
        return {inner: each for inner, each in members.items() if PurePosixPath(inner).name.lower() not in CLUTTER}

    def _of_file(self, name: str, path: Path) -> Iterator[Frame]:
        try:
            with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as image:
                # A phone's JPEG may hold more images, such as a map of depth.
                is_photo = image.format in ("JPEG", "MPO")
                pages = 1 if is_photo else getattr(image, "n_frames", 1)
                self._expect(pages)
                for number in range(pages):
                    image.seek(number)
                    self._check_size(*image.size)
                    yield Frame(name, _as_rgb(image), number if pages > 1 else None, is_photo)
        except UnidentifiedImageError:
            yield from self._of_video(name, path)
        except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
            raise _unreadable(f"is damaged ({str(error)[:200]}); save it again") from None

    def _check_size(self, width: float, height: float) -> None:
        if width * height > self._limits.max_image_pixels:
            problem = f"the image has {width:.0f}x{height:.0f} pixels, over {self._limits.max_image_pixels}"
            raise InputError("too_large", f"{problem}; shrink it, or raise OPFORGE_MAX_IMAGE_PIXELS")

    def _of_video(self, name: str, path: Path) -> Iterator[Frame]:
        if not re.match(VIDEO, _head(path), re.S):
            raise _unreadable(f"is no image or video that can be read; send one of {', '.join(FORMATS)} or MP4")
        video = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, cv2.getNumThreads()])
        try:
            video.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
            self._check_size(video.get(cv2.CAP_PROP_FRAME_WIDTH), video.get(cv2.CAP_PROP_FRAME_HEIGHT))
            stated = video.get(cv2.CAP_PROP_FRAME_COUNT) if re.match(COUNTED_VIDEO, _head(path), re.S) else 0
            self._expect(stated)
            rate = video.get(cv2.CAP_PROP_FPS)
            for number in count():
                if (pixels := video.read()[1]) is None:
                    break
                yield Frame(name, cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), number, True, rate if rate > 0 else 25)
        finally:
            video.release()
        if number == 0:
            raise _unreadable("is damaged, or has a codec that cannot be read; save it again, as H.264 in MP4")
        if number < stated * COMPLETE_SHARE:
            raise _unreadable(f"ends after {number} of its {stated:.0f} frames; send all of it")


def _as_rgb(image: Image.Image) -> np.ndarray:
    """As a viewer shows it: upright, and with a plain page behind what is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if image.mode == "F" or not 0 <= values.min() <= values.max() < 2**16:
            raise _unreadable("has 32 bits a pixel, which have no fixed white; save it with 8 or 16")
        image = Image.fromarray((values >> 8).astype("uint8"))
    if not image.has_transparency_data:
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))
    image = image.convert("RGBA")
    on_white = _over(image, "white")
    # White lettering would vanish.
    return on_white if on_white.min() < LIGHT else _over(image, "black")


def _over(image: Image.Image, colour: str) -> np.ndarray:
    return np.array(Image.alpha_composite(Image.new("RGBA", image.size, colour), image).convert("RGB"))
