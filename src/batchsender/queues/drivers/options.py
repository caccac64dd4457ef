"""A driver's numbers, which a URL's query can set as well as `open_queue`."""

from collections.abc import Mapping
from urllib.parse import parse_qsl

from ..._core.errors import ConfigurationError


def numbers_from(
    query: str, given: Mapping[str, float], ranges: Mapping[str, tuple[float, float]]
) -> dict[str, float]:
    """What the query says replaces what is `given`. Errors never quote it: it may be a secret."""
    values: dict[str, float | str] = {**given, **dict(parse_qsl(query, keep_blank_values=True))}
    numbers = {}
    for name, value in values.items():
        if name not in ranges:
            raise ConfigurationError(f"the URL has an unknown option; use {' or '.join(ranges)}")
        least, most = ranges[name]
        try:
            numbers[name] = float(value)
            is_valid = least <= numbers[name] <= most
        except (TypeError, ValueError):
            is_valid = False
        if not is_valid:
            raise ConfigurationError(f"{name} is not valid; use a number from {least} to {most}")
    return numbers
