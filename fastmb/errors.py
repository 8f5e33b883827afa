"""Exceptions that name Python parameters, which the command line prints as flags."""

import re
from collections.abc import Callable

_PARAMETER_PATTERN = re.compile(r"`(\w+)(?:=(\w+))?`")


class OptionError(ValueError):
    """An error that the caller can avoid by changing the value of a parameter.

    Args:
        description: the cause. It may contain user data, and is never rewritten.
        remedy: the fix, with each parameter in backticks, as `name` or `name=value`. It must not
            contain user data, which `format_message` could mistake for a parameter.
    """

    def __init__(self, description: str, remedy: str) -> None:
        super().__init__(description, remedy)
        self.description, self.remedy = description, remedy

    @property
    def parameters(self) -> list[str]:
        """The distinct parameter names in `remedy`, in order of appearance."""
        return list(dict.fromkeys(name for name, _ in _PARAMETER_PATTERN.findall(self.remedy)))

    def format_message(self, format_parameter: Callable[[str, str | None], str]) -> str:
        """Return the message with each parameter replaced by `format_parameter(name, value)`."""
        return self._join_message(
            _PARAMETER_PATTERN.sub(lambda match: format_parameter(match[1], match[2]), self.remedy)
        )

    def __str__(self) -> str:
        return self._join_message(self.remedy)

    def _join_message(self, remedy: str) -> str:
        separator = "\n" if "\n" in self.description else "; "
        return f"{self.description}{separator}{remedy}"


class MemoryLimitError(OptionError, MemoryError):
    """A fit needs more memory than its device has."""
