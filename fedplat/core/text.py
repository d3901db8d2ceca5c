"""Text files as editors and spreadsheets save them, and names as people type them."""

from __future__ import annotations

import codecs
import io
import re
import unicodedata
from pathlib import Path
from typing import BinaryIO

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_BLOCK = 2**20


def encoding_of(file: BinaryIO) -> str:
    """What a byte-order mark says; else UTF-16 if every other byte is zero, UTF-8 if that fits, or Windows-1252."""
    head = file.read(4096)
    file.seek(0)
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return name
    for name, high in (("utf-16-le", head[1::2]), ("utf-16-be", head[0::2])):
        if 2 * high.count(0) > len(high) > 0:
            return name
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        while block := file.read(_BLOCK):
            decoder.decode(block)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return "cp1252"
    finally:
        file.seek(0)
    return "utf-8"


def decoded(content: bytes) -> str:
    return content.decode(encoding_of(io.BytesIO(content)), errors="replace")


def folded(name: str) -> str:
    """What a name is compared by: without its case, its outer spaces, or the form of its accents."""
    return " ".join(unicodedata.normalize("NFC", name).replace("\ufeff", "").casefold().split())


def natural(name: str | Path) -> tuple[list[tuple[float, str]], str]:
    """A key that sorts site-2 before site-10, and numbers by their values."""
    text = str(name)
    if re.fullmatch(r"-?\d{1,300}(\.\d+)?", text):
        return [(-1.0, ""), (float(text), "")], text
    pieces = enumerate(re.split(r"(\d{1,300})", folded(text)))
    return [(float(piece), "") if place % 2 else (-1.0, piece) for place, piece in pieces], text


def as_cell(text: str) -> str:
    """Guard text with a leading apostrophe where a spreadsheet would run it as a formula."""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text


def from_cell(cell: str) -> str:
    return cell.removeprefix("'")
