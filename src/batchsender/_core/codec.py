"""Codecs turn a payload into the bytes that a destination stores."""

import gzip
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from io import BytesIO
from typing import Any, Literal, Protocol

import msgspec

from .errors import ConfigurationError, EncodeError, MessageTooLarge, needs_extra
from .message import Format

#: The format of a payload that was bytes already.
BINARY = Format("application/octet-stream")
#: The format of a payload that was a `str`.
TEXT = Format("text/plain; charset=utf-8")
#: The format of a payload that was encoded as JSON.
JSON = Format("application/json")

MAX_UNPACKED_BYTES = 64 * 1024 * 1024


class Codec(Protocol):
    """Turns a payload into bytes. Subclass this, and write `encode`."""

    #: True if `encode` puts the headers in the bytes, for destinations that have none.
    carries_headers: bool = False

    def encode(self, payload: Any, headers: Mapping[str, Any] | None) -> tuple[bytes, Format]:
        """Return the bytes and their format. This runs inside `enqueue`, in the caller's thread."""
        ...


class JsonCodec(Codec):
    """The default codec. Bytes pass through, `str` becomes UTF-8, and the rest becomes JSON."""

    def encode(self, payload: Any, headers: Mapping[str, Any] | None) -> tuple[bytes, Format]:
        if type(payload) is not dict:  # A dict, the usual payload, skips two slow checks.
            if isinstance(payload, (bytes, bytearray, memoryview)):
                return bytes(payload), BINARY
            if isinstance(payload, str):
                return payload.encode(), TEXT
        return _encode_json(payload), JSON


def _to_json_data(value: Any) -> Any:
    if hasattr(value, "model_dump"):  # This recognizes a pydantic model without importing pydantic.
        return value.model_dump(mode="json")
    raise EncodeError(
        f"a value of type {type(value).__name__} has no JSON form; "
        "convert it first, or give the handler another codec"
    )


_encode_json = msgspec.json.Encoder(enc_hook=_to_json_data).encode
_decode_json = msgspec.json.Decoder().decode
#: The `JsonCodec` that the built-in handlers use unless they are given another codec.
DEFAULT_CODEC = JsonCodec()


class _Compressing(Codec):
    """Compresses what another codec encodes, and adds `name` to the content encoding."""

    def __init__(self, codec: Codec, name: str, compress: Callable[[bytes], bytes]) -> None:
        self.carries_headers = codec.carries_headers
        self.inner = codec
        self._name = name
        self._compress = compress

    def encode(self, payload: Any, headers: Mapping[str, Any] | None) -> tuple[bytes, Format]:
        body, inner = self.inner.encode(payload, headers)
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
        # This makes a compressor for each call, since a shared one is not thread-safe.
        super().__init__(codec, "zstd", partial(zstandard.compress, level=level))


def is_built_in(codec: Codec) -> bool:
    """Whether `decode` undoes all that the codec does."""
    if type(codec) is GzipCodec or type(codec) is ZstdCodec:
        return is_built_in(codec.inner)
    return type(codec) is JsonCodec


#: Messages that are read back from storage share their Format objects.
format_of = lru_cache(maxsize=64)(Format)


def decode(body: bytes, body_format: Format, max_bytes: int = MAX_UNPACKED_BYTES) -> Any:
    """Undo the built-in codecs. A content type that is neither JSON nor text stays bytes."""
    if body_format.content_encoding:
        body = decompress(body, body_format.content_encoding, max_bytes)
    kind = kind_of(body_format.content_type)
    if kind == "json":
        return _decode_json(body)
    return body.decode() if kind == "text" else body


@lru_cache(maxsize=64)
def kind_of(content_type: str) -> Literal["json", "text", None]:
    """Classify a content type as "json" or "text", or return None for plain bytes.

    Text in a charset other than UTF-8 counts as bytes.
    """
    media_type, _, parameters = content_type.lower().replace(" ", "").partition(";")
    if media_type == JSON.content_type or media_type.endswith("+json"):
        return "json"
    is_utf8 = "charset=" not in parameters or "utf-8" in parameters
    return "text" if media_type.startswith("text/") and is_utf8 else None


def decompress(body: bytes, content_encoding: str, max_bytes: int) -> bytes:
    """Undo each compression that `content_encoding` lists, last first.

    Raises:
        MessageTooLarge: The result exceeds `max_bytes`. This guards against a decompression bomb.
        ValueError: An encoding is neither gzip nor zstd.
    """
    for name in reversed(content_encoding.lower().replace(" ", "").split(",")):
        if name == "gzip":
            body = gzip.GzipFile(fileobj=BytesIO(body)).read(max_bytes + 1)
        elif name == "zstd":
            body = _read_zstd(body, max_bytes + 1)
        elif name not in ("identity", "binary", "utf-8", "utf8"):  # AMQP clients send these.
            raise ValueError("its content encoding is neither gzip nor zstd")
        if len(body) > max_bytes:
            raise MessageTooLarge(f"it unpacks to more than {max_bytes:,} bytes")
    return body


def _read_zstd(body: bytes, most: int) -> bytes:
    with needs_extra("zstd"):
        import zstandard
    plain = zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True).read(most)
    if len(plain) < min(most, zstandard.frame_content_size(body)):
        raise EOFError("the compressed data ends early")  # The reader does not raise for this.
    return plain


def pack_headers(headers: Mapping[str, Any]) -> bytes:
    try:
        return msgspec.msgpack.encode(headers)
    except Exception:  # The encoder's own error may quote the value.
        raise EncodeError(
            "a header cannot be stored; use values that are text, bytes, 64-bit numbers, booleans, "
            "None, datetimes, or lists or dicts of those"
        ) from None


def unpack_headers(data: bytes) -> dict[str, Any]:
    return msgspec.msgpack.decode(data, type=dict[str, Any])


def _check_level(level: int, highest: int) -> None:
    if level not in range(1, highest + 1):
        raise ConfigurationError(f"level={level!r} is not valid; use 1 to {highest}")
