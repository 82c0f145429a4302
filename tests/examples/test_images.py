import numpy as np
import pytest
from PIL import ExifTags, Image

from examples.images import check_writable, read_image, write_image

RGB = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
DEEP = np.random.default_rng(1).integers(0, 65536, (5, 7), np.uint16)


@pytest.fixture
def reread(tmp_path):
    def save_and_read(image, name="image.png", **options):
        image.save(tmp_path / name, **options)
        pixels = read_image(tmp_path / name)
        assert pixels.dtype == np.float32
        assert pixels.flags.c_contiguous
        return pixels

    return save_and_read


def assert_shows(pixels, expected):
    expected = np.broadcast_to(np.atleast_3d(expected), (*expected.shape[:2], 3))
    np.testing.assert_allclose(pixels, expected, atol=1e-6)


def test_colour_grey_and_black_and_white(reread):
    assert_shows(reread(Image.fromarray(RGB)), RGB / 255)
    assert_shows(reread(Image.fromarray(RGB[..., 0])), RGB[..., 0] / 255)
    assert_shows(reread(Image.fromarray(RGB[..., 0] > 127)), 1.0 * (RGB[..., 0] > 127))


@pytest.mark.parametrize("channels", [1, 3])
def test_alpha_is_laid_on_white(reread, channels):
    colour, alpha = RGB[..., :channels], RGB[::-1, :, :1]
    expected = colour / 255 * (alpha / 255) + 1 - alpha / 255
    assert_shows(reread(Image.fromarray(np.dstack([colour, alpha]))), expected)


def test_palette_with_a_transparent_entry(reread):
    palette = np.array([[255, 0, 0], [0, 51, 0], [0, 0, 102]], np.uint8)
    indices = RGB[..., 0] % 3
    image = Image.fromarray(indices)
    image.putpalette(palette.tobytes())
    assert_shows(reread(image), palette[indices] / 255)
    palette[1] = 255
    assert_shows(reread(image, transparency=1), palette[indices] / 255)


@pytest.mark.parametrize(("name", "dtype"), [("a.png", "<u2"), ("a.tif", ">u2"), ("a.pgm", "<u2")])
def test_16_bit_grey_keeps_its_depth(reread, name, dtype):
    assert_shows(reread(Image.fromarray(DEEP.astype(dtype)), name), DEEP / 65535)


@pytest.mark.parametrize(("peak", "shown"), [(0.5, 0.5), (40, 1)])
def test_floats_are_scaled_only_if_brighter_than_white(reread, peak, shown):
    grey = (DEEP / DEEP.max()).astype(np.float32)
    assert_shows(reread(Image.fromarray(grey * peak), "a.tif"), grey * shown)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(("dtype", "top"), [("u1", 255), ("u2", 65535), ("f4", 1)])
def test_a_tiff_whose_lowest_value_is_white(tmp_path, dtype, top, compression):
    samples = (DEEP / 65535 * top).astype(dtype)
    write_tiff = pytest.importorskip("tifffile").imwrite
    write_tiff(tmp_path / "a.tif", samples, photometric="miniswhite", compression=compression)
    assert_shows(read_image(tmp_path / "a.tif"), 1 - samples / top)


def test_big_endian_floats_are_read_or_if_compressed_refused(tmp_path):
    write_tiff, grey = pytest.importorskip("tifffile").imwrite, (DEEP / 65535).astype("f4")
    write_tiff(tmp_path / "a.tif", grey, byteorder=">")
    assert_shows(read_image(tmp_path / "a.tif"), grey)
    write_tiff(tmp_path / "a.tif", grey, byteorder=">", compression="zlib")
    with pytest.raises(ValueError, match=r"a\.tif .*big-endian; save it uncompressed"):
        read_image(tmp_path / "a.tif")


def test_a_12_bit_tiff_is_white_at_4095(tmp_path):
    Image.frombytes("I;16", (2, 1), b"\xff\xf3\x33\0").save(path := tmp_path / "a.tif")
    bits_per_sample = b"\2\1\3\0\1\0\0\0"  # the tag, before its value
    path.write_bytes(path.read_bytes().replace(bits_per_sample + b"\20", bits_per_sample + b"\14"))
    assert_shows(read_image(path), np.array([[1, 0.2]]))


def test_a_tiff_of_unsigned_32_bit_integers(tmp_path):
    samples = np.array([[0, 3 * 2**30, 2**32 - 1]], np.uint32)
    pytest.importorskip("tifffile").imwrite(tmp_path / "a.tif", samples)
    assert_shows(read_image(tmp_path / "a.tif"), np.array([[0, 0.75, 1]]))


def test_a_transparent_16_bit_grey_is_white(reread):
    expected = np.where(DEEP[0, 0] == DEEP, 1, DEEP / 65535)
    assert_shows(reread(Image.fromarray(DEEP), transparency=int(DEEP[0, 0])), expected)


@pytest.mark.filterwarnings("error")
def test_a_large_picture_is_read_quietly_up_to_pillows_limit(reread, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 18)
    assert_shows(reread(Image.fromarray(RGB)), RGB / 255)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 17)
    with pytest.raises(ValueError, match=r"image\.png has more than 34 pixels; scale it down"):
        reread(Image.fromarray(RGB))


def test_a_truncated_picture_is_refused_by_name(tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / "a.png")
    path.write_bytes(path.read_bytes()[:90])
    with pytest.raises(ValueError, match=r"a\.png .*truncated"):
        read_image(path)


def test_exif_orientation_is_applied(reread):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    assert_shows(reread(Image.fromarray(RGB), exif=exif), np.rot90(RGB, -1) / 255)


def test_cmyk(reread):
    inks = np.dstack([255 - RGB, np.zeros((5, 7), np.uint8)])
    assert_shows(reread(Image.frombytes("CMYK", (7, 5), inks.tobytes()), "a.tif"), RGB / 255)


def test_writing_rounds_and_clips(tmp_path):
    write_image(tmp_path / "a.png", np.array([[[-1, 0.999, 2], [0.2, 0.003, 0.001]]], np.float32))
    with Image.open(tmp_path / "a.png") as written:
        assert np.asarray(written).tolist() == [[[0, 255, 255], [51, 1, 0]]]


@pytest.mark.parametrize(("name", "message"), [("a.txt", "extension"), ("no/a.png", "directory")])
def test_an_output_that_cannot_be_written_is_refused(tmp_path, name, message):
    with pytest.raises(ValueError, match=message):
        check_writable(tmp_path / name)
