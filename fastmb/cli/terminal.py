"""Prints text with control characters escaped, because ids may contain terminal sequences."""

import re
import sys

_CONTROL_CHARACTERS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    """Escape control and bidirectional formatting characters in `text`, except newlines."""
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def print_stdout(text: object = "") -> None:
    """Print a command's result to stdout."""
    print(escape_control_characters(str(text)), flush=True)


def print_stderr(text: object) -> None:
    """Print a status or error message to stderr."""
    print(escape_control_characters(str(text)), file=sys.stderr, flush=True)
