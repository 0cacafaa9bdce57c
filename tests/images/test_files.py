"""Pictures as people save them give what a viewer shows, and damaged ones a message."""

import base64
import io
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms

from jaxllm import EngineArgs
from jaxllm.multimodal.image import WHITE
from jaxllm.multimodal.sources import Source
from jaxllm.multimodal.urls import Access
from tests.images.support import CROPPING, picture, scoring, with_pictures
from tests.support import run, slow_case

RGB = np.asarray(picture(23, 14))
GREY = RGB[..., 0]
ALPHA = np.asarray(picture(23, 14, seed=1))[..., :1]
# How a camera stores the upright picture under each of EXIF's orientations.
STORED = {
    1: RGB, 2: RGB[:, ::-1], 3: RGB[::-1, ::-1], 4: RGB[::-1], 5: RGB.swapaxes(0, 1),
    6: np.rot90(RGB), 7: RGB[::-1, ::-1].swapaxes(0, 1), 8: np.rot90(RGB, -1),
}  # fmt: skip


def saved(image, format="PNG", **options):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def seen(given, background=WHITE):
    source = Source(given, copies=False)
    _, size = source.inspect(Access(), background)
    found = np.asarray(source.image(background)).astype(int)
    assert found.shape == (*size, 3)
    return found


def on_white(colours, alpha):
    return colours * (alpha / 255) + 255 - alpha


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "JPEG"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_turns_a_picture_upright(format, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    data = saved(STORED[orientation], format, exif=exif, lossless=True, quality=100, subsampling=0)
    (loaded := Image.open(io.BytesIO(data))).load()
    for form in data, Image.open(io.BytesIO(data)), loaded:
        assert abs(seen(form) - RGB).max() <= 4 * (format == "JPEG")


def _palette():
    image = Image.fromarray(GREY % 4)
    image.putpalette(RGB[0, :4].tobytes())
    return image


_INKS = Image.frombytes("CMYK", (23, 14), np.dstack([~RGB, 0 * GREY]).tobytes())
_URL_SAFE = base64.urlsafe_b64encode(saved(RGB)).decode().rstrip("=")
FORMS = {
    "alpha": (saved(np.dstack([RGB, ALPHA])), on_white(RGB, ALPHA)),
    "grey": (saved(GREY), GREY[..., None]),
    "grey and alpha": (saved(np.dstack([GREY, ALPHA])), on_white(GREY[..., None], ALPHA)),
    "one bit": (saved(GREY > 99), 255 * (GREY[..., None] > 99)),
    "palette": (saved(_palette()), RGB[0, GREY % 4]),
    **{
        f"clear palette {format}": (
            saved(_palette(), format, transparency=2),
            np.where(GREY[..., None] % 4 == 2, 255, RGB[0, GREY % 4]),
        )
        for format in ("PNG", "GIF")
    },
    **{
        f"16-bit {format}": (saved(GREY * np.uint16(257), format), GREY[..., None])
        for format in ("PNG", "TIFF", "PPM")
    },
    "clear 16-bit": (
        saved(GREY * np.uint16(257), transparency=257 * int(GREY[0, 0])),
        np.where(GREY[0, 0] == GREY, 255, GREY)[..., None],
    ),
    "float TIFF": (saved(GREY / np.float32(255), "TIFF"), GREY[..., None]),
    "CMYK TIFF": (saved(_INKS, "TIFF"), RGB),
    "CMYK JPEG": (saved(_INKS, "JPEG", quality=100), RGB),
    "array": (RGB, RGB),
    "channels first": (RGB.transpose(2, 0, 1), RGB),
    "floats": (RGB / 255, RGB),
    "wide integers": (RGB.astype(np.int64), RGB),
    "a row of datasets": ({"bytes": saved(RGB), "path": "a.png"}, RGB),
    "data URL": (f"data:image/png;base64,{base64.b64encode(saved(RGB)).decode()}", RGB),
    "data URL in lines": (f"data:;base64,{base64.encodebytes(saved(RGB)).decode().rstrip()}", RGB),
    "URL-safe data": (f"DATA:;base64,{_URL_SAFE}", RGB),
}  # fmt: skip


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_what_a_viewer_shows(form):
    given, expected = FORMS[form]
    assert abs(seen(given) - expected).max() <= 1


def test_a_profile_that_is_not_for_inks_leaves_the_formula():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert (
        seen(saved(Image.fromarray(RGB).convert("CMYK"), "TIFF", icc_profile=profile)) == RGB
    ).all()


def test_the_colour_behind_transparency_can_be_chosen():
    args = EngineArgs("a", media_io_kwargs={"image": {"rgba_background_color": [0, 0, 0]}})
    assert abs(seen(FORMS["alpha"][0], args.picture_background) - RGB * (ALPHA / 255)).max() <= 1


def test_a_file_gives_the_result_of_its_pixels(qwen, tmp_path):
    own, llm = qwen
    (exif := Image.Exif())[0x0112] = 6
    (path := tmp_path / "a picture #1.png").write_bytes(saved(STORED[6], exif=exif))
    with Image.open(path) as closed:
        pass
    forms = path, str(path), path.as_uri(), closed, Image.open(path), {"path": str(path)}
    outputs = run(llm, [with_pictures(own.mark, each) for each in forms], scoring(1))
    own.check([with_pictures(own.mark, Image.fromarray(RGB))] * len(forms), outputs)
    assert forms[4].tile  # The caller's object holds no pixels yet.


def test_a_bad_picture_is_named_before_anything_runs(qwen, tmp_path):
    own, llm = qwen
    (cut := tmp_path / "cut.jpg").write_bytes(saved(picture(99, 99), "JPEG")[:-900])
    os.mkfifo(tmp_path / "pipe")
    for bad, cause in [
        (cut, r"\('.*cut.jpg'\).*truncated"),
        (Image.open(cut), r"\('.*cut.jpg'\).*truncated"),
        (saved(RGB)[:-200], "truncated"),
        (b"<html>Not found</html>", "damaged, or in none of the formats"),
        (saved(RGB, "EPS"), "none of the formats"),
        (tmp_path / "absent.png", "absent.png.*No such file"),
        (tmp_path / "pipe", "not a file"),
        ("data:image/png,abc", "base64"),
        ("s3://bucket/a.png", "no data:"),
        (saved(Image.new("1", (9500, 9500))), "89,478,485 pixels"),
        (Image.new("RGB", (402, 2)), "200 times"),
        (np.zeros((0, 4, 3), np.uint8), "4 by 0"),
        (RGB * 1.0, "white is 1"),
        (np.full((4, 4, 3), np.nan), "white is 1"),
        (np.zeros((5, 5, 7), np.uint8), r"shape \(5, 5, 7\)"),
        (7, "Give a Pillow image"),
    ]:
        prompts = ["Text.", with_pictures(2 * own.mark, RGB, bad)]
        with pytest.raises(ValueError, match=f"Prompt at index 1: Picture at index 1.*{cause}"):
            run(llm, prompts, scoring(1))
    assert not llm._core.model_runner.images._kept
    good, failed = run(llm, prompts, scoring(1), on_error="skip")
    assert good.outputs[0].token_ids and "Picture at index 1" in failed.error


@pytest.mark.parametrize(
    "name", ["idefics3", "qwen3_vl", *map(slow_case, ("gemma3", "gemma4", "mistral3", "llava"))]
)
@settings(max_examples=40)
@given(st.integers(1, 150), st.integers(1, 150), st.booleans())
def test_any_size_is_planned_and_resized_as_transformers_does(family, name, width, height, other):
    own, image = family(name), picture(width, height)
    options = _OTHER.get(name, {}) if other else {}
    processor = own.vision.processor.with_options(options)
    if name == "mistral3" and max(width, height) > 60 * min(width, height):
        return  # transformers would resize a side to nothing.
    ids, inputs = own.inputs(with_pictures(own.mark, image), **options)
    layout = processor.layout(height, width, own.tokenizer.convert_ids_to_tokens)
    views, unit = processor.views(image), processor.geometry.unit
    assert [(len(each) // unit, each.shape[1] // unit) for each in views] == [*layout.grids]
    assert ids.count(processor.config.image_token_id) == sum(grid.size for grid in layout.grids)
    assert max(grid.size for grid in layout.grids) <= processor.largest_view
    # The order of the values is the tower's concern, and the families' own tests check it.
    factors, offsets = processor.normalisation
    found = np.sort(np.concatenate([(each * factors + offsets).ravel() for each in views]))
    expected = np.sort(inputs["pixel_values"].numpy().ravel())
    expected = {"qwen3_vl": expected[::2], "gemma4": expected[-len(found) :]}.get(name, expected)
    np.testing.assert_allclose(found, expected, atol=1e-5)


_OTHER = {
    "idefics3": {"size": {"longest_edge": 47}},
    "qwen3_vl": {"size": {"shortest_edge": 3000, "longest_edge": 3100}},
    "gemma3": {"do_pan_and_scan": True, **CROPPING},
    "gemma4": {"max_soft_tokens": 140},
    "mistral3": {"size": {"longest_edge": 99}},
}
