"""From what a request gives to the pixels that a viewer would show."""

import base64
import itertools
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from bulkhead.fairness.executor import lane_for
from bulkhead_render import ImageError, RenderOptions, parse_request
from bulkhead_render.images import decoding, fetching, sources
from bulkhead_render.images.decoding import decode, measure
from bulkhead_render.images.sources import read_files
from bulkhead_render.request.images import ImageSource
from support.pictures import (
    asking,
    bad_files,
    blank_png,
    file_of,
    in_base64,
    jpeg_with_scans,
    noise,
    plain,
    png_with_chunks,
    serving,
)

PICTURE = file_of(noise(9, 7))
RED, WHITE, GREY = (255, 0, 0), (255, 255, 255), (128, 128, 128)


def read(*texts, hosts=()):
    return list(sources.read_files([ImageSource(f"image[{n}]", text) for n, text in enumerate(texts)], hosts))


@pytest.mark.parametrize(
    ("image", "kind", "options", "colour"),
    [
        *((plain("red"), kind, {}, RED) for kind in ("PNG", "JPEG", "WEBP", "GIF")),
        (plain("red"), "JPEG", {"progressive": True}, RED),
        (plain("red"), "MPO", {"save_all": True, "append_images": [plain("blue")]}, RED),
        (plain("red"), "GIF", {"save_all": True, "append_images": [plain("blue")]}, RED),
        (plain("red").convert("CMYK"), "JPEG", {}, RED),
        (plain("red").convert("P"), "PNG", {}, RED),
        (plain(GREY).convert("L"), "JPEG", {}, GREY),
        (plain("white").convert("1"), "PNG", {}, WHITE),
        (Image.new("I;16", (8, 8), 128 * 257), "PNG", {}, GREY),
        *((Image.new("RGBA", (8, 8), (0, 0, 0, 0)), kind, {}, WHITE) for kind in ("PNG", "WEBP")),
        (Image.new("LA", (8, 8), (0, 127)), "PNG", {}, GREY),
        (Image.new("P", (8, 8), 0), "PNG", {"transparency": 0}, WHITE),
        (plain("black"), "PNG", {"transparency": (0, 0, 0)}, WHITE),
    ],
)
def test_every_kind_of_file_gives_the_colour_that_a_viewer_shows(image, kind, options, colour):
    decoded = decode(file_of(image, kind, **options), "image")
    assert decoded.mode == "RGB" and np.abs(np.array(decoded, int) - colour).max() <= 3


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright(orientation):
    stored = noise(9, 7)
    stored.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(stored)
    assert np.array_equal(decode(file_of(stored, exif=stored.getexif()), "image"), upright)
    assert decode(file_of(stored, "JPEG", exif=stored.getexif()), "image").size == upright.size


@pytest.mark.parametrize(
    ("words", "data"),
    [
        *bad_files().items(),
        ("has 9000 by 9000 pixels", blank_png(9000, 9000)),
        ("is not a PNG", file_of(plain("red"), "TIFF")),
        ("is not a PNG", b""),
        ("has 1 by 70000 pixels; the limit of a side", blank_png(1, 70_000)),
        ("is cut into too many chunks", png_with_chunks(50_000)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_position(words, data):
    with pytest.raises(ImageError, match=rf"^Invalid request: image\[3\] {words}"):
        decode(data, "image[3]")


def test_a_jpegs_scans_are_limited_and_count_as_work():
    assert measure(jpeg_with_scans(10), "image").work * 8 == measure(jpeg_with_scans(64), "image").work
    with pytest.raises(ImageError, match="progressive JPEG of over 64 scans"):
        measure(jpeg_with_scans(300), "image")
    with_video = file_of(plain("red"), "JPEG", comment=b"\xff\xda" * 99) + b"\xff\xda" * 99
    assert measure(with_video, "image").work == 64 * 64


def test_images_queue_by_their_pixels_and_not_by_their_bytes():
    files = [blank_png(8000, 8000), file_of(noise(500, 500))]
    assert [lane_for([ImageSource("image", in_base64(file))]) for file in files] == ["large images", "images"]


def test_a_large_image_is_halved_in_bands_as_if_whole(monkeypatch):
    picture = noise(33, 601).convert("RGBA")
    picture.putalpha(noise(33, 601, 1).convert("L"))
    whole = decode(file_of(picture), "image")
    monkeypatch.setattr(decoding, "_HALVED_ABOVE", 1)
    assert np.array_equal(decode(file_of(picture), "image"), whole.reduce(2))


@settings(max_examples=150)
@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF"]), st.integers(0, 700), st.binary(max_size=4), st.booleans())
def test_a_damaged_file_is_read_or_refused(kind, place, bytes_, cut):
    data = file_of(noise(16, 16), kind)
    try:
        assert decode(data[:place] + bytes_ + (b"" if cut else data[place + len(bytes_) :]), "image").mode == "RGB"
    except ImageError as error:
        assert str(error).startswith("Invalid request: image ")


def test_base64_as_people_write_it():
    text = in_base64(PICTURE)
    spellings = [
        text,
        f"DATA:image/jpeg;charset=utf-8;base64,{text}",
        base64.encodebytes(PICTURE).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(PICTURE).decode().rstrip("="),
        "data:image/png;base64," + text.replace("+", "%2B"),
        "data:image/png;base64," + text.replace("+", " "),
        base64.encodebytes(PICTURE).decode().replace("\n", " "),
    ]
    assert read(*spellings) == [PICTURE] * len(spellings)


def test_each_formats_spelling_of_a_part():
    spellings = [
        {"type": "image_url", "image_url": {"url": "abc"}},
        {"type": "image_url", "image_url": "abc"},
        {"type": "input_image", "image_url": "abc", "detail": "auto"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "abc"}},
        {"type": "image", "source": {"type": "url", "url": "abc"}},
        {"type": "image", "url": "abc"},
        {"type": "image", "image": "abc"},
    ]
    assert [part.source().text for part in parse_request(asking(*spellings)).images] == ["abc"] * len(spellings)


def test_local_files_are_never_read(tmp_path):
    (path := tmp_path / "picture.png").write_bytes(PICTURE)
    for text in (str(path), path.as_uri()):
        with pytest.raises(ImageError, match="local files are never read"):
            read(text, hosts=["localhost"])


def answer(path):
    kind, _, rest = path[1:].partition("/")
    if kind == "to":
        return 302, {"Location": rest if ":" in rest.partition("/")[0] else f"/{rest}"}, []
    if kind == "endless":
        return 200, {}, itertools.repeat(bytes(1 << 16))
    if kind == "slow":
        return 200, {}, (time.sleep(0.02) or b"x" for _ in itertools.count())
    return (200, {}, [PICTURE]) if kind == "picture" else (404, {}, [b"secret"])


@pytest.fixture
def site():
    with serving(answer) as server:
        yield server


def test_a_listed_host_is_fetched_through_redirects(site):
    urls = [f"http://{site.host}/{path}" for path in ("picture/a b é?c=d", "to/to/to/picture")]
    assert read(*urls, hosts=[site.host]) == [PICTURE] * 2
    assert site.paths[0] == "/picture/a%20b%20%C3%A9?c=d"


def test_no_other_host_is_asked(site):
    with serving(answer) as other:
        for url, hosts, words in [
            (f"http://{other.host}/picture", [], "this server fetches none"),
            (f"http://{other.host}/picture", [site.host], "is not in allowed_media_domains"),
            (f"http://{other.host}/picture", ["127.0.0.1"], "is not in allowed_media_domains"),
            (f"http://{site.host}@{other.host}/picture", [site.host], "without a user name"),
            (f"http://{site.host}/to/http://{other.host}/picture", [site.host], "is not in allowed_media_domains"),
            (f"http://{site.host}/to/ftp://{other.host}/picture", [site.host, other.host], "is not an http or https"),
        ]:
            with pytest.raises(ImageError, match=words):
                read(url, hosts=hosts)
        assert not other.paths


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("to/to/to/to/picture", "redirects more than 3 times"),
        ("missing", "status 404$"),
        ("endless", "past 32 MiB"),
        ("slow", "must arrive within"),
    ],
)
def test_the_limits_of_a_fetch(site, path, words, monkeypatch):
    if path == "slow":
        monkeypatch.setattr(fetching, "SECONDS", 0.2)
    with pytest.raises(ImageError, match=words):
        read(f"http://{site.host}/{path}", hosts=[site.host])


@pytest.mark.parametrize("entry", ["*", "https://example.com", "example.com/images", "a,b", "", "example.com:x"])
def test_an_entry_that_is_no_host_is_refused(entry):
    with pytest.raises(ValueError, match="takes a list of HOST or HOST:PORT"):
        RenderOptions(allowed_media_domains=(entry,))


def test_a_download_that_breaks_off_is_not_blamed_on_the_file():
    with serving(lambda path: (200, {"Content-Length": str(len(PICTURE))}, [PICTURE[:50]])) as site:
        source = ImageSource("here", f"http://{site.host}/a.png")
        with pytest.raises(ImageError, match="cannot be fetched: the host closed the connection after 50 bytes"):
            list(read_files([source], [site.host]))
