"""Keeps environments that share a service apart, even one that has no prefix.

Each prefix leaves a mark before its first message, so the others can tell its channels from theirs.
"""

import re
from contextlib import suppress

from .._core.errors import ConfigurationError, InvalidMessage
from .connection import Connection

_SEPARATOR = re.compile(r"[-_.:/]")
_MARK = "prefix"
MARK_VALUE = "used"


class Prefix:
    def __init__(self, text: str, connection: Connection) -> None:
        if not isinstance(text, str) or (text and not _SEPARATOR.match(text[-1])):
            raise ConfigurationError(
                f"prefix={text!r} is not valid; end it with one of - _ . : /, as in 'staging-'"
            )
        self.text = text
        #: The name of its mark.
        self.mark = text + _MARK if text else None
        self._connection = connection
        self._is_marked = False
        self._is_ours: dict[str, bool] = {}  # for the names of the last listing

    async def leave_a_mark(self) -> None:
        if (mark := self.mark) and not self._is_marked:
            await self._connection.call(lambda driver: driver.set_mark(mark, MARK_VALUE))
            self._is_marked = True

    async def has_a_mark(self) -> bool:
        """No prefix needs none."""
        return self.mark is None or await self._is_there(self.mark)

    async def channels_among(self, names: list[str], *, of_longer_prefixes: bool) -> list[str]:
        names = [name for name in names if name.startswith(self.text) and name != self.text]
        if not of_longer_prefixes:
            known, marked = self._is_ours, dict[str, bool]()
            self._is_ours = {
                name: known[name] if name in known else await self._check(name, marked)
                for name in names
            }
            names = [name for name, is_ours in self._is_ours.items() if is_ours]
        return sorted(name.removeprefix(self.text) for name in names)

    async def _check(self, name: str, marked: dict[str, bool]) -> bool:
        for separator in _SEPARATOR.finditer(name, len(self.text)):
            mark = name[: separator.end()] + _MARK
            if mark not in marked:
                marked[mark] = await self._is_there(mark)
            if marked[mark]:
                return False
        return True

    async def _is_there(self, mark: str) -> bool:
        with suppress(InvalidMessage):  # then nobody could have left it
            self._connection.model.check_channel(mark)
            return await self._connection.call(lambda driver: driver.has_mark(mark))
        return False
