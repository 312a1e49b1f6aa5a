"""This module reads and parses one TOML file, and keeps the spelling of its hexadecimal numbers."""

import re
import tomllib
from typing import Any

from devwarden.proto.files.documents import NO_BREAK_SPACE, BadFile, read_text

# This matches each string or comment, even one that is never closed, so a search stays linear.
_STRING_OR_COMMENT = "|".join(
    (
        r'"""(?:\\.?|[^\\])*?(?:"{3,5}|\Z)',
        r"'''.*?(?:'{3,5}|\Z)",
        r'"(?:\\.|[^"\\\n])*+"?',
        r"'[^'\n]*+'?",
        r"#[^\n]*+",
    )
)
# This matches a value such as 0X15B3. A key may be spelled in the same way, and is valid.
_CAPITAL_HEX = r"(?<![\w.-])0X[0-9a-fA-F]++(?![\w-]|[ \t]*+[=.])"


class Hex(int):
    """A number keeps its spelling, such as 0x15b3, for where text such as a PCI ID is wanted."""

    written: str


def read(path: str) -> str:
    """Return the file's text, in which a no-break space outside a string has become a space."""
    return _search_for(NO_BREAK_SPACE).sub(lambda m: " " if m["bare"] else m[0], read_text(path))


def parse(path: str, text: str) -> dict[str, Any]:
    try:
        tables = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        for match in _search_for(_CAPITAL_HEX).finditer(text):
            if number := match["bare"]:
                fix = f'write {number.replace("X", "x")} with a small x, or "{number}" in quotes'
                line = text.count("\n", 0, match.start()) + 1
                raise BadFile(path, f"{number} is not valid TOML; {fix}", line) from None
        raise BadFile(path, f"is not valid TOML: {error}") from None
    except RecursionError:
        raise BadFile(path, "is nested too deeply") from None
    if "0x" in text:
        # To tomllib, the IDs 0x1021 and 4129 are one number. tomlkit tells them apart, but slowly.
        import tomlkit

        tables = _with_spellings(tables, tomlkit.parse(text))
    return tables


def upgraded(text: str) -> str:
    """Quote each bare 0X15B3, which earlier releases read as "0X15B3" and may have stored."""
    return _search_for(_CAPITAL_HEX).sub(lambda m: f'"{m[0]}"' if m["bare"] else m[0], text)


def _search_for(pattern: str) -> re.Pattern[str]:
    """Return a search whose group "bare" matches the pattern outside strings and comments."""
    return re.compile(f"{_STRING_OR_COMMENT}|(?P<bare>{pattern})", re.DOTALL)


def _with_spellings(value: Any, written: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_spellings(each, written[key]) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_spellings(*pair) for pair in zip(value, written, strict=True)]
    if type(value) is int and re.fullmatch(r"0x[0-9a-fA-F]+", written.as_string()):
        value = Hex(value)
        value.written = written.as_string()
    return value
