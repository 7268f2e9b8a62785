"""Images as a viewer shows them: upright, in 8-bit RGB, and on white where they are transparent.

A source is the path of a file, or a data: address. An InputError's message follows the image's name.
"""

import base64
import contextlib
import hashlib
import io
import os
import signal
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from . import InputError

try:
    from PIL import Image, PngImagePlugin, UnidentifiedImageError
except ModuleNotFoundError:
    raise ModuleNotFoundError(name="pillow") from None

_MOST_PIXELS = 200_000_000
_MOST_FETCHED = 64 << 20  # Bytes.
_SECONDS_TO_ANSWER = 30
_LFS_POINTER = b"version https://git-lfs"
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "PPM", "AVIF")  # Pillow reads others by running programs.

_ORIENTATION = 0x0112
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)

Image.MAX_IMAGE_PIXELS = _MOST_PIXELS // 2  # Pillow refuses twice this, from the header.
PngImagePlugin.MAX_TEXT_CHUNK = 8 << 20  # Editors keep their history there, and printers their colours.
warnings.simplefilter("ignore")  # Of metadata that is not used, and of large images that are within the limit.


def _file_of(source: str) -> IO[bytes]:
    if source.startswith("data:"):
        return io.BytesIO(base64.b64decode(source.partition(",")[2] + "=="))  # Some writers leave the padding out.
    return Path(os.fsdecode(source.encode())).open("rb")  # In UTF-8, whatever the locale.


def _digest(file: IO[bytes]) -> int:
    digest, place = hashlib.blake2b(digest_size=8), file.tell()
    file.seek(0)
    while block := file.read(1 << 18):
        digest.update(block)
    file.seek(place)
    return int.from_bytes(digest.digest(), "little")


@contextlib.contextmanager
def _opened(source: str) -> Iterator[tuple[Image.Image, int]]:
    """The image with its header read, and the digest of its bytes."""
    try:
        with _file_of(source) as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise InputError("is only a pointer of Git LFS. Run `git lfs pull` in its folder.")
            yield Image.open(file, formats=_FORMATS), _digest(file)  # What is refused is not read to its end.
    except Image.DecompressionBombError:
        raise InputError(f"has over {_MOST_PIXELS:,} pixels, which is the limit. Save it smaller.") from None
    except UnidentifiedImageError:
        raise InputError("is no JPEG, PNG, WebP, GIF, BMP, TIFF, PPM or AVIF image. Save it as one.") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise InputError(f"cannot be read: {cause}. Replace it, or remove the row.") from None


def _orientation(image: Image.Image) -> Any:
    """Once it is loaded, since a TIFF is turned by then. Viewers pass over broken metadata."""
    try:
        return image.getexif().get(_ORIENTATION)
    except Exception:
        return None


def _check_brightness(image: Image.Image) -> None:
    """Nothing says which 32-bit or signed value is white, but for floats from 0 to 1."""
    if image.mode != "F" and (image.mode, image.format) != ("I", "TIFF"):
        return
    extremes: Any = image.getextrema()
    least, most = extremes
    if image.mode != "F" or not -0.01 <= least <= most <= 1.01:
        raise InputError(f"has values from {least:g} to {most:g}, on no known scale. Save it with 8 or 16 bits.")


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 255, not scale them.
        image = image.convert("I").point(lambda value: value * (1 / 257) + 0.5).convert("L")
    elif image.mode == "F":
        image = image.point(lambda value: value * 255 + 0.5).convert("L")
    elif image.has_transparency_data:
        front = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", front.size, "white")
        image.paste(front, mask=front)
    return image if image.mode == "RGB" else image.convert("RGB")


def _bytes_per_pixel(image: Image.Image) -> int:
    """The most that decoding holds at once. Pillow keeps a pixel in up to 4."""
    if image.format in ("WEBP", "AVIF"):  # Their decoders keep whole frames of their own.
        return 20
    is_plain = image.mode == "RGB" and not image.has_transparency_data and not image.info.get("progressive")
    return (4 if is_plain else 12) + (4 if _orientation(image) in _TURNS else 0)


def start() -> None:
    # A scheduler sends it to all, and the run must finish its step to save.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    Image.preinit()


def measure(source: str) -> dict[str, int]:
    """Also finds damage behind the header. For that a JPEG need only be decoded at an eighth of its size."""
    with _opened(source) as (image, digest):
        size = image.size
        is_draft = image.draft(None, (1, 1)) is not None
        image.load()
        _check_brightness(image)
        width, height = size if is_draft else image.size
        if _orientation(image) in _SIDEWAYS:
            width, height = height, width
        return {"width": width, "height": height, "digest": digest, "bytes_per_pixel": _bytes_per_pixel(image)}


def pixels(source: str, digest: int, steps: list[tuple[int, int, int]]) -> bytes:
    """[height, width, 3], after a resize for each (width, height, Pillow's number of a filter)."""
    with _opened(source) as (image, found):
        if found != digest:
            raise InputError("has changed since the job's data was read. Start the job again.")
        image.load()
        turn = _TURNS.get(_orientation(image))
        image = _as_rgb(image)
        if turn is not None:
            image = image.transpose(turn)
        for width, height, resample in steps:
            image = image.resize((width, height), resample)
        return image.tobytes()


def fetch(address: str) -> str:
    """As a source."""
    from http.client import HTTPException
    from urllib import parse, request

    class WebOnly(request.HTTPRedirectHandler):
        def redirect_request(self, *arguments: Any, **keys: Any) -> request.Request | None:
            following = super().redirect_request(*arguments, **keys)
            return following if following and following.type in ("http", "https") else None

    try:
        asked = request.Request(parse.quote(address, safe="%/:?#[]@!$&'()*+,;=~"), headers={"User-Agent": "shardfit"})
        with request.build_opener(WebOnly).open(asked, timeout=_SECONDS_TO_ANSWER) as reply:
            content = reply.read(_MOST_FETCHED + 1)
    except (OSError, ValueError, HTTPException) as error:
        cause = getattr(error, "reason", None) or type(error).__name__
        raise InputError(f"cannot be fetched: {cause}. Correct the address, or remove the row.") from None
    if len(content) > _MOST_FETCHED:
        raise InputError(f"is larger than {_MOST_FETCHED >> 20} MiB. Download it, and give its path.")
    return "data:;base64," + base64.b64encode(content).decode()
