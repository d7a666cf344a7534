"""Turns an image's file into the pixels that the model sees, just as vLLM does."""

import base64
import io
import warnings

from PIL import Image, ImageOps

from rl_core.images.store import BadImage, check_size

MAX_PIXELS = 50_000_000
MAX_ASPECT_RATIO = 200  # Qwen's processors refuse more
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


def decode(data: bytes) -> Image.Image:
    """Returns the picture in RGB, turned as its EXIF tag says, and on white where it is transparent."""
    picture = _upright(_open(data))
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    with_alpha = picture.convert("RGBA")
    on_white = Image.new("RGB", picture.size, "white")
    on_white.paste(with_alpha, mask=with_alpha)
    return on_white


def check(data: bytes) -> None:
    """Raises ValueError unless the file could be shown to a model. It takes less time than decoding it."""
    try:
        check_size(len(data))
        picture = _open(data)
        picture.draft(None, (1, 1))
        _upright(picture)
    except BadImage as error:
        raise ValueError(error.message.removesuffix(".")) from None


def data_url(data: bytes) -> str:
    kind = _open(data).format or ""
    media_type = "image/jpeg" if kind == "MPO" else Image.MIME[kind]  # a phone's JPEG may hold several frames
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _upright(picture: Image.Image) -> Image.Image:
    try:
        picture.load()
    except (OSError, ValueError, SyntaxError) as error:
        raise BadImage(f"an image is damaged: {error}.") from None
    try:
        return ImageOps.exif_transpose(picture)
    except Exception:  # Pillow raises errors of many kinds. A server might then show the picture unturned
        raise BadImage("an image's EXIF data is damaged. Save it without that.") from None


def _open(data: bytes) -> Image.Image:
    """Reads only the header."""
    too_large = BadImage(f"an image has more than the limit of {MAX_PIXELS // 10**6} megapixels. Make it smaller.")
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow warns of a size that is above our limit anyway
            picture = Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError:
        raise too_large from None
    except OSError:
        raise BadImage(f"an image is damaged, or is none of these: {', '.join(FORMATS)}.") from None
    if picture.width * picture.height > MAX_PIXELS:
        raise too_large
    if max(picture.size) > MAX_ASPECT_RATIO * min(picture.size):
        raise BadImage(f"an image is over {MAX_ASPECT_RATIO} times as long as it is wide. Crop it, or pad it.")
    if picture.mode.startswith(("I", "F")):  # converting it would clip nearly every pixel to white
        raise BadImage("an image has more than 8 bits for its shades of grey. Save it with 8.")
    return picture
