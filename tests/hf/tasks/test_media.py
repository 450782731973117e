"""Files as people save them give what a clean file gives."""

import numpy as np
import pytest
from PIL import Image

from ptec import PtecError
from ptec.errors import PtecWarning
from ptec.hf import media
from tests.hf.tasks.support import RATE, clip, picture, tones


def _turned(image, path):
    (tags := Image.Exif())[0x0112] = 6  # To be shown turned to the right.
    image.rotate(90, expand=True).save(path, exif=tags)


@pytest.mark.parametrize(
    ("mode", "save"),
    [
        ("RGB", lambda image, path: image.convert("RGBA").save(path)),
        ("RGB", _turned),
        ("RGB", lambda image, path: image.convert("CMYK").save(path, "TIFF")),
        ("L", lambda image, path: image.convert("L").save(path)),
        ("L", lambda image, path: image.convert("LA").save(path)),
        ("L", lambda image, path: Image.fromarray(np.asarray(image.convert("L")) * np.uint16(257)).save(path)),
        ("L", lambda image, path: Image.fromarray(np.asarray(image.convert("L")) * np.uint16(257)).save(path, "PPM")),
        ("P", lambda image, path: image.convert("P").save(path)),
    ],
)
def test_forms_of_an_image(mode, save, tmp_path):
    save(picture(), tmp_path / "a.png")
    assert np.array_equal(media.read_image(tmp_path / "a.png"), picture().convert(mode).convert("RGB"))


def test_what_is_transparent_is_white(tmp_path):
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(tmp_path / "a.png")
    assert media.read_image(tmp_path / "a.png").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(("name", "rate", "channels"), [("a.wav", 44100, 2), ("a.flac", 48000, 1), ("a.wav", 8000, 1)])
def test_forms_of_a_clip(name, rate, channels, tmp_path):
    clip(tones(1, rate)[:, None] * np.float32([0.5, 1.5] if channels == 2 else [1]), tmp_path / name, rate)
    np.testing.assert_allclose(media.read_audio(tmp_path / name, RATE), tones(1), atol=2e-3)


@pytest.mark.parametrize("read", [media.read_image, lambda path: media.read_audio(path, RATE)])
@pytest.mark.parametrize(
    ("contents", "cause"),
    [(None, "missing"), (b"", "empty"), (b"words", "a text file"), (b"RIFF\0\1\2", "Give a whole")],
)
def test_a_broken_file_is_named(read, contents, cause, tmp_path):
    if contents is not None:
        (tmp_path / "broken").write_bytes(contents)
    with pytest.raises(PtecError, match=f"Cannot read .*broken as .*{cause}"):
        read(tmp_path / "broken")


def test_a_cut_image_and_an_empty_clip_are_refused(tmp_path):
    picture().save(path := tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes()[:-400])
    with pytest.raises(PtecError, match="truncated"):
        media.read_image(path)
    with pytest.raises(PtecError, match="no sound"):
        media.read_audio(clip(tones(0), tmp_path / "a.wav"), RATE)


@pytest.mark.parametrize("mode", ["F", "I"])
def test_an_image_of_an_unknown_range_is_refused(mode, tmp_path):
    picture().convert(mode).save(tmp_path / "a.tif")
    with pytest.raises(PtecError, match="32 bits"):
        media.read_image(tmp_path / "a.tif")


@pytest.mark.filterwarnings("error")
def test_a_cut_clip_is_warned_of_but_not_one_that_was_written_to_a_pipe(tmp_path):
    whole = (path := clip(tones(1), tmp_path / "a.wav")).read_bytes()
    path.write_bytes(whole[: -2 * RATE])
    with pytest.warns(PtecWarning, match="cut short: it has 50%"):
        media.read_audio(path, RATE)
    size = whole.index(b"data") + 4
    path.write_bytes(whole[:size] + (0x7FFFF000).to_bytes(4, "little") + whole[size + 4 :])
    assert np.array_equal(media.read_audio(path, RATE), tones(1))


def test_a_long_clip_is_cut_in_its_pauses():
    samples = np.ones(7000, np.float32)
    samples[2500:2600] = samples[5000:5100] = 0
    pieces = media.pieces(samples, 10, 3000)
    assert np.array_equal(np.concatenate(pieces), samples)
    assert [(piece[0], piece[-1]) for piece in pieces] == [(1, 0), (0, 0), (0, 1)]


@pytest.mark.parametrize("length", [1, 299, 300, 301, 599, 601, 5000])
def test_each_piece_fits(length):
    pieces = media.pieces(np.random.default_rng(length).standard_normal(length, np.float32), 20, 300)
    assert all(20 <= len(piece) <= 300 for piece in pieces)
    assert sum(map(len, pieces)) == max(20, length)
