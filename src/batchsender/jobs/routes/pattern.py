"""Patterns that capture parts of an address, and templates that use those parts."""

import re
from collections.abc import Mapping

from ..._core.errors import ConfigurationError

Parts = Mapping[str, str]

_PLACE = re.compile(r"\{([A-Za-z_][A-Za-z0-9_]*\*?)\}")


class Pattern:
    """`{name}` takes some text with no slash, and `{name*}` at the end takes all the rest."""

    def __init__(self, text: str) -> None:
        pieces, names = _split(text, "the pattern")
        self.names = [name.removesuffix("*") for name in names]
        if len(set(self.names)) < len(names):
            raise ConfigurationError("the pattern has two parts of one name; rename one")
        if "" in pieces[1:-1]:
            raise ConfigurationError("two parts of the pattern touch; put a separator between them")
        if not text.isprintable() or "*" in "".join(pieces):
            raise ConfigurationError(
                "the pattern may have no control character and no bare '*'; "
                "write {name} for one part, or {name*} for all the rest"
            )
        expression = re.escape(pieces[0])
        for position, name in enumerate(names, 1):
            is_last = position == len(names)
            if name.endswith("*") and (not is_last or pieces[-1]):
                raise ConfigurationError(f"{{{name}}} takes all the rest; put it at the very end")
            part = "(.+)" if name.endswith("*") else "([^/]+?)"
            following = re.escape(pieces[position]) + r"\Z" * is_last
            expression += f"(?>{part}{following})"  # atomic, so that no part is tried twice
        self._fullmatch = re.compile(expression).fullmatch

    def match(self, address: str) -> Parts | None:
        found = self._fullmatch(address)
        return found and dict(zip(self.names, found.groups(), strict=True))


class Template:
    def __init__(self, text: str, what: str, pattern: Pattern) -> None:
        self.pieces, names = _split(text, what)
        self.names = [name.removesuffix("*") for name in names]
        for name in self.names:
            if name not in pattern.names:
                raise ConfigurationError(f"{what} has {{{name}}}, which the pattern lacks; add it")

    def values(self, parts: Parts) -> list[str]:
        return [parts[name] for name in self.names]

    def fill(self, parts: Parts) -> str:
        return "".join(map(str.__add__, self.pieces, [*self.values(parts), ""]))


def _split(text: str, what: str) -> tuple[list[str], list[str]]:
    """The literal pieces, and the names between them."""
    if not isinstance(text, str) or not text:
        raise ConfigurationError(f"{what} must be text, and not empty")
    found = _PLACE.split(text)
    if {"{", "}"} & set("".join(found[::2])):
        raise ConfigurationError(f"{what} has a stray brace; write each part as {{name}}")
    return found[::2], found[1::2]
