"""Parses one TOML file, and keeps the spelling of its hexadecimal numbers."""

import re
import tomllib
from typing import Any

from devwarden.proto.documents import BadFile

# How many bare numbers of one file may start with 0X. Each costs one more parse.
_CAPITAL_PREFIXES = 256


class Hex(int):
    """A number written as 0x15b3. Where text is wanted, such as a PCI ID, its digits count."""

    written: str


def parse(path: str, text: str) -> dict[str, Any]:
    tries = 0
    while True:
        try:
            tables = tomllib.loads(text)
            break
        except tomllib.TOMLDecodeError as error:
            mended, tries = _quote_number(text, str(error)), tries + 1
            if mended == text or tries > _CAPITAL_PREFIXES:
                raise BadFile(path, f"is not valid TOML: {error}") from None
            text = mended
        except RecursionError:
            raise BadFile(path, "is nested too deeply") from None
    if "0x" in text:
        # To tomllib, the IDs 0x1021 and 4129 are one number. tomlkit tells them apart, but slowly.
        import tomlkit

        tables = _with_spellings(tables, tomlkit.parse(text))
    return tables


def _quote_number(text: str, error: str) -> str:
    """TOML has no 0X, but a PCI ID may be in any letter case. Quotes the one that was refused."""
    if not (place := re.search(r"line (\d+), column (\d+)", error)):
        return text
    at = sum(len(line) + 1 for line in text.split("\n")[: int(place[1]) - 1]) + int(place[2]) - 1
    number = re.compile(r"0X[0-9a-fA-F]+").match(text, at - 1)
    return f'{text[: at - 1]}"{number[0]}"{text[number.end() :]}' if number else text


def _with_spellings(value: Any, written: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_spellings(each, written[key]) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_spellings(*pair) for pair in zip(value, written, strict=True)]
    if type(value) is int and re.fullmatch(r"0x[0-9a-fA-F]+", written.as_string()):
        value = Hex(value)
        value.written = written.as_string()
    return value
