"""Images, zips and videos as people have them."""

import weakref

import cv2
import numpy as np
import pytest
from PIL import Image

from opforge.errors import InputError
from opforge.specs import Limits
from tests.opforge.client.helpers import zipped
from tests.workers.pipelines.loading import COLOUR_CONFIG, load, noise, on_disk, plain, run_files, saved, video
from workers.pipelines.images import read_frames

IMAGE = noise(24, 32)
GREY = IMAGE[..., :1].repeat(3, axis=2)
# Even blocks, which JPEG keeps.
BLOCKS = noise(2, 3).repeat(16, 0).repeat(16, 1)
ALPHA = noise(24, 32, 1)[..., :1]
PRIMARIES = [plain(colour) for colour in 255 * np.eye(3)]


@pytest.fixture
def frames(tmp_path):
    def read(files, **limits):
        folder, paths = on_disk(files, tmp_path)
        return list(read_frames(list(paths.items()), folder, Limits(**limits)))

    return read


@pytest.fixture(scope="module")
def pipeline(forge):
    return load(forge, COLOUR_CONFIG)


def turned_by(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    return {"exif": exif, "quality": 100, "subsampling": 0}


def sixteen_bits(image):
    return cv2.imencode(".png", image.astype("uint16") * 257)[1].tobytes()


PALETTED = Image.fromarray(BLOCKS).quantize(8)
LETTERING = np.dstack([plain((255,) * 3), ALPHA])
KINDS = {
    "png": (saved(IMAGE), IMAGE, 0),
    "webp": (saved(IMAGE, "WEBP", lossless=True), IMAGE, 0),
    "bmp": (saved(IMAGE, "BMP"), IMAGE, 0),
    "tiff": (saved(IMAGE, "TIFF"), IMAGE, 0),
    "grey": (saved(GREY[..., 0]), GREY, 0),
    "one bit": (saved(GREY[..., 0] > 127), (GREY > 127) * 255, 0),
    "palette": (saved(PALETTED, "GIF"), BLOCKS, 0),
    "16 bits": (sixteen_bits(IMAGE[..., ::-1]), IMAGE, 0),
    "16 bits of grey": (sixteen_bits(GREY[..., 0]), GREY, 0),
    "alpha": (saved(np.dstack([IMAGE, ALPHA])), 255 - (255 - IMAGE) * (ALPHA / 255), 1),
    "grey with alpha": (saved(np.dstack([GREY[..., 0], ALPHA])), 255 - (255 - GREY) * (ALPHA / 255), 1),
    "white on nothing": (saved(LETTERING), ALPHA.repeat(3, axis=2), 1),
    "cmyk": (saved(Image.fromarray(BLOCKS).convert("CMYK"), "JPEG", quality=100), BLOCKS, 2),
    "exif 3": (saved(np.rot90(BLOCKS, 2), "JPEG", **turned_by(3)), BLOCKS, 2),
    "exif 6": (saved(np.rot90(BLOCKS, 1), "JPEG", **turned_by(6)), BLOCKS, 2),
    "exif 8": (saved(np.rot90(BLOCKS, 3), "JPEG", **turned_by(8)), BLOCKS, 2),
    "exif 2": (saved(BLOCKS[:, ::-1], "JPEG", **turned_by(2)), BLOCKS, 2),
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_image_is_read_as_a_viewer_shows_it(frames, kind):
    content, want, levels = KINDS[kind]
    (frame,) = frames({"misnamed.jpg": content})
    assert (frame.content.dtype, frame.content.shape, frame.number) == ("uint8", want.shape, None)
    np.testing.assert_allclose(frame.content.astype(float), want, atol=levels)


def test_each_page_of_a_tiff_is_a_frame(frames):
    found = frames({"scan.tif": saved(IMAGE, "TIFF", save_all=True, append_images=[Image.fromarray(BLOCKS)])})
    assert [(each.number, each.content.tolist()) for each in found] == [(0, IMAGE.tolist()), (1, BLOCKS.tolist())]


BAD = {
    "empty.png": (b"", "no image or video"),
    "notes.txt": (b"#EXTM3U\nclip.ts\n", "no image or video"),
    "cut.png": (saved(IMAGE)[:900], "damaged"),
    "cut.jpg": (saved(noise(64, 64), "JPEG")[:1500], "damaged"),
    "cut.zip": (zipped({"a.png": saved(IMAGE)})[:900], "zip"),
    "cut.mp4": (video(PRIMARIES)[:100], "damaged"),
    "depth.tif": (saved(np.ones((4, 4), "float32"), "TIFF"), "32 bits"),
}


def test_a_bad_file_fails_only_its_own_record(forge, pipeline):
    files = {"first.png": saved(plain()), **{name: each[0] for name, each in BAD.items()}, "last.png": saved(plain())}
    records, _ = run_files(forge, pipeline, files)
    assert [each["fn"] for each in records] == list(files)
    assert records[0]["label_names"] == records[-1]["label_names"] == ["green", "blue"]
    for record in records[1:-1]:
        assert record["error"]["code"] == "bad_image"
        assert BAD[record["fn"]][1] in record["error"]["message"]


def test_a_zip_gives_its_images_without_the_clutter(forge, pipeline):
    members = {f"{folder}/é 1.png": saved(image.repeat(3, 0)) for folder, image in zip("abc", PRIMARIES, strict=True)}
    clutter = {"__MACOSX/a/._é 1.png": b"x", "a/.DS_Store": b"x", "b/Thumbs.db": b"x"}
    records, pictures = run_files(forge, pipeline, {"photos.zip": zipped(members | clutter)})
    assert [(each["fn"], each["class_ids"][0]) for each in records] == list(zip(members, range(3), strict=True))
    for record, image in zip(records, PRIMARIES, strict=True):
        assert Image.open(pictures / record["picture"]).getpixel((31, 71)) == tuple(image[0, 0])


@pytest.mark.parametrize(("suffix", "codec"), [(".mp4", "mp4v"), (".avi", "MJPG"), (".mkv", "FFV1")])
def test_a_video_gives_a_record_a_frame_and_a_drawn_video(forge, pipeline, suffix, codec):
    records, pictures = run_files(forge, pipeline, {f"clip{suffix}": video(PRIMARIES * 2, suffix, codec)})
    assert [(each["frame_id"], each["class_ids"][0]) for each in records] == [(n, n % 3) for n in range(6)]
    assert {each["picture"] for each in records} == {"clip.mp4"}
    drawn = cv2.VideoCapture(str(pictures / "clip.mp4"))
    assert (drawn.get(cv2.CAP_PROP_FRAME_COUNT), drawn.get(cv2.CAP_PROP_FPS)) == (6, 10)


def test_a_video_that_was_cut_short_says_so(frames):
    whole = video([noise(48, 64, seed) for seed in range(20)], ".avi", "MJPG")
    *read, last = frames({"clip.avi": whole[: len(whole) // 2]})
    assert f"ends after {len(read)} of its 20 frames" in last.content.message


@pytest.mark.parametrize("content", [saved(IMAGE), video(PRIMARIES)], ids=["image", "video"])
def test_the_limit_on_pixels(frames, content):
    large, small = frames({"large": content, "small": saved(IMAGE[1:])}, max_image_pixels=32 * 24 - 1)
    assert large.content.code == "too_large"
    assert "32x24" in large.content.message
    assert small.content.shape == (23, 32, 3)


@pytest.mark.parametrize(
    "content",
    [video(PRIMARIES), video(PRIMARIES, ".mkv", "FFV1"), zipped(dict.fromkeys("abc", saved(IMAGE)))],
    ids=["mp4", "mkv", "zip"],
)
def test_the_limit_on_frames(frames, content):
    assert len(frames({"upload": content}, max_frames=3)) == 3
    with pytest.raises(InputError, match=r"over 2 images and frames.*OPFORGE_MAX_FRAMES"):
        frames({"upload": content}, max_frames=2)


def test_a_frame_is_let_go_before_the_next_but_one_is_read(tmp_path):
    folder, paths = on_disk({"clip.mp4": video([plain(height=240, width=320)] * 30)}, tmp_path)
    held = []
    for frame in read_frames(list(paths.items()), folder, Limits()):
        held.append(weakref.ref(frame.content))
        assert sum(each() is not None for each in held) <= 2
    assert len(held) == 30
