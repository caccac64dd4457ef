"""Codecs turn a payload into the bytes that a destination stores."""

import gzip
from collections.abc import Callable, Mapping
from functools import partial
from io import BytesIO
from typing import Any, Protocol

import msgspec

from .errors import ConfigurationError, EncodeError, needs_extra


class Format(msgspec.Struct, frozen=True, gc=False):
    """What a reader must know about encoded bytes, in the terms of HTTP and AMQP."""

    content_type: str
    content_encoding: str | None = None


BINARY = Format("application/octet-stream")
TEXT = Format("text/plain; charset=utf-8")
JSON = Format("application/json")

MAX_UNPACKED_BYTES = 64 * 1024 * 1024


class Codec(Protocol):
    """Subclass this to write a codec. `encode` runs inside `enqueue`, on the caller's thread."""

    #: True if `encode` puts the headers in the bytes, for destinations that have none.
    carries_headers: bool = False

    def encode(self, payload: Any, headers: Mapping[str, Any] | None) -> tuple[bytes, Format]: ...


class JsonCodec(Codec):
    """Bytes pass through, `str` becomes UTF-8, and everything else becomes JSON."""

    def encode(self, payload: Any, headers: Mapping[str, Any] | None) -> tuple[bytes, Format]:
        if type(payload) is not dict:  # the usual payload skips two slow checks
            if isinstance(payload, (bytes, bytearray, memoryview)):
                return bytes(payload), BINARY
            if isinstance(payload, str):
                return payload.encode(), TEXT
        return _encode_json(payload), JSON


def _to_json_data(value: Any) -> Any:
    if hasattr(value, "model_dump"):  # a pydantic model, known without importing pydantic
        return value.model_dump(mode="json")
    raise EncodeError(
        f"a value of type {type(value).__name__} has no JSON form; "
        "convert it first, or give the handler another codec"
    )


_encode_json = msgspec.json.Encoder(enc_hook=_to_json_data).encode
_decode_json = msgspec.json.Decoder().decode
DEFAULT_CODEC = JsonCodec()


class _Compressing(Codec):
    def __init__(self, codec: Codec, name: str, compress: Callable[[bytes], bytes]) -> None:
        self.carries_headers = codec.carries_headers
        self._codec = codec
        self._name = name
        self._compress = compress

    def encode(self, payload: Any, headers: Mapping[str, Any] | None) -> tuple[bytes, Format]:
        body, inner = self._codec.encode(payload, headers)
        encoding = ", ".join(filter(None, (inner.content_encoding, self._name)))
        return self._compress(body), Format(inner.content_type, encoding)


class GzipCodec(_Compressing):
    """Compresses each message that `codec` encodes, with gzip."""

    def __init__(self, codec: Codec = DEFAULT_CODEC, *, level: int = 6) -> None:
        _check_level(level, highest=9)
        super().__init__(codec, "gzip", partial(gzip.compress, compresslevel=level, mtime=0))


class ZstdCodec(_Compressing):
    """Compresses each message that `codec` encodes, with Zstandard. Needs the `zstd` extra."""

    def __init__(self, codec: Codec = DEFAULT_CODEC, *, level: int = 3) -> None:
        with needs_extra("zstd"):
            import zstandard
        _check_level(level, highest=22)
        # A compressor for each call: a shared one is not safe from threads.
        super().__init__(codec, "zstd", partial(zstandard.compress, level=level))


def decode(body: bytes, body_format: Format, max_bytes: int = MAX_UNPACKED_BYTES) -> Any:
    """Undo the built-in codecs. A content type that is neither JSON nor text stays bytes."""
    if body_format.content_encoding:
        body = unpack(body, body_format.content_encoding, max_bytes)
    if body_format.content_type == JSON.content_type:
        return _decode_json(body)
    return body.decode() if body_format.content_type == TEXT.content_type else body


def unpack(body: bytes, content_encoding: str, max_bytes: int) -> bytes:
    for name in reversed(content_encoding.split(", ")):
        if name == "gzip":
            body = gzip.GzipFile(fileobj=BytesIO(body)).read(max_bytes + 1)
        elif name == "zstd":
            with needs_extra("zstd"):
                import zstandard
            body = zstandard.ZstdDecompressor().stream_reader(body).read(max_bytes + 1)
        else:
            raise ValueError("its content encoding is neither gzip nor zstd")
        if len(body) > max_bytes:
            raise ValueError(f"it unpacks to more than {max_bytes:,} bytes")
    return body


def _check_level(level: int, highest: int) -> None:
    if level not in range(1, highest + 1):
        raise ConfigurationError(f"level={level!r} is not valid; use 1 to {highest}")
