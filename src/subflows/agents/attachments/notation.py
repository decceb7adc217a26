"""What a document stores as a code and shows as text: the numbers of lists, formatted values, and symbols."""

from __future__ import annotations

import datetime
import functools
import re

_ROMAN = (
    (1000, "m"), (900, "cm"), (500, "d"), (400, "cd"), (100, "c"), (90, "xc"), (50, "l"), (40, "xl"), (10, "x"),
    (9, "ix"), (5, "v"), (4, "iv"), (1, "i"),
)  # fmt: skip
_WINGDINGS = {
    "wingdings": {
        0x4A: "☺", 0x4C: "☹", 0x6C: "●", 0x6E: "■", 0x6F: "☐", 0x71: "☐", 0x72: "☐", 0x78: "☒", 0x9F: "•", 0xA1: "○",
        0xA7: "▪", 0xA8: "☐", 0xD8: "➢", 0xDF: "←", 0xE0: "→", 0xE1: "↑", 0xE2: "↓", 0xE8: "➔", 0xFB: "✗", 0xFC: "✓",
        0xFD: "☒", 0xFE: "☑",
    },
    "wingdings 2": {0x4F: "✗", 0x50: "✓", 0x51: "☒", 0x52: "☑", 0x53: "☒", 0x54: "☒", 0xA3: "☐"},
}  # fmt: skip
_LONGEST_DURATION = 1000  # days. A larger number that is shown as a time of day is a moment
_FORMAT_PART = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].|(General|.)', re.IGNORECASE)


def list_number(number: int, style: str) -> str:
    """`style` is Word's or PowerPoint's name for it. One that is not known gives the same number in digits."""
    style = style.lower()
    if not 0 < number < 4000:
        return str(number)
    if "roman" in style:
        text = ""
        for size, letters in _ROMAN:
            count, number = divmod(number, size)
            text += letters * count
    elif style.endswith("letter") or style.startswith("alpha"):
        text = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    else:
        return f"{number:02}" if style == "decimalzero" else str(number)
    return text.upper() if style.startswith(("upper", "alphauc", "romanuc")) else text


def symbol(font: str, code: int) -> str:
    """A character of a font that has pictures or Greek in the places of letters."""
    if code > 0xFF and code >> 8 != 0xF0:
        return chr(code)
    code &= 0xFF
    if font.lower() == "symbol":
        from pypdf._codecs import charset_encoding

        return charset_encoding["/Symbol"][code]
    if is_symbol_font(font):
        return _WINGDINGS.get(font.lower(), {}).get(code, f"[{font} symbol {code}]")
    return chr(code) if chr(code).isprintable() else " "


def is_symbol_font(font: str) -> bool:
    return font.lower().startswith(("wingdings", "webdings")) or font.lower() == "symbol"


def formatted(stored: str, format: str, is_1904: bool = False) -> str:
    """A number of Excel's, unrounded. Its format counts only where it changes the meaning."""
    try:
        number = float(stored)
        kind, before, digits, after = _read_format(format)
        if kind == "duration" or (kind == "time" and 1 <= number < _LONGEST_DURATION):
            return _duration(number)
        if kind != "number":
            return _date(number, is_1904)
    except (ValueError, OverflowError):
        return stored
    if "%" in digits:
        return f"{number * 100:.15g}%"
    text = stored if stored.isdecimal() else f"{number:.15g}"  # all the digits that Excel keeps
    if text.isdecimal() and not digits.strip("0-"):  # as postal codes are
        text = text.zfill(digits.count("0"))
    return f"{before}{text}{after}".strip()


@functools.lru_cache(1024)
def _read_format(format: str) -> tuple[str, str, str, str]:
    """Its kind, and its digits with the currency or unit before and after them."""
    from openpyxl.styles.numbers import is_date_format, is_timedelta_format

    format = format[:255]
    if is_timedelta_format(format):
        return "duration", "", "", ""
    if is_date_format(format):
        has_day = re.search("[dy]|mmm", "".join(part[-1] for part in _FORMAT_PART.findall(format)), re.IGNORECASE)
        kind = "date" if has_day else "time"
        return kind, "", "", ""
    before = digits = after = ""
    for *literals, code in _FORMAT_PART.findall(format):
        if code == ";":
            break
        if code and (code in "0#?.,%Ee+-/@" or code.lower() == "general"):
            digits, after = digits + code, ""
        elif digits:
            after += "".join(literals) + code
        else:
            before += "".join(literals) + code
    if not digits:
        before = ""
    if digits.endswith(","):  # its unit is thousands or millions, and the value is given in full
        after = ""
    return "number", before.strip("("), digits, after.strip(")")


def _duration(days: float) -> str:
    minutes, milliseconds = divmod(round(abs(days) * 86_400_000), 60_000)
    seconds = f"{milliseconds / 1000:06.3f}".removesuffix(".000")
    sign = "-" if days < 0 else ""
    return f"{sign}{minutes // 60}:{minutes % 60:02}:{seconds}"


def _date(days: float, is_1904: bool) -> str:
    from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel

    if days < 0:
        return _duration(days)
    epoch = MAC_EPOCH if is_1904 else WINDOWS_EPOCH
    moment = from_excel(days, epoch)
    return str(moment).removesuffix(" 00:00:00") if isinstance(moment, datetime.datetime) else str(moment)
