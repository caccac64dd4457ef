"""Finds the field that `--key` names."""

import msgspec

from ..._core.errors import InvalidMessage

_fields_of = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def key_of(body: bytes, field: str) -> str:
    """That field's text, or its number as written. `a.b` reaches into an object."""
    value, rest = body, field
    while rest:
        fields = _fields_of(value) if value.startswith(b"{") else {}
        name, _, rest = (rest, "", "") if rest in fields else rest.partition(".")
        if name not in fields:
            raise InvalidMessage(f"it has no field {field!r}, which --key asks for")
        value = bytes(fields[name])
    if value.startswith((b"{", b"[", b"null")):
        raise InvalidMessage(f"its field {field!r} is no key; --key needs text or a number")
    return msgspec.json.decode(value, type=str) if value.startswith(b'"') else value.decode()
