"""Settings from options, then BATCHSENDER_* variables, then a TOML file."""

import os
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

import msgspec

from .._core.errors import ConfigurationError
from .._core.settings import MIB, check_name, check_weight
from ..queues import DEFAULT_URL, Queue, WorkerSettings, open_queue
from ..queues.worker.settings import USUAL_RETRY

_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(?:i?b)?|(b))?", re.IGNORECASE)


class RouteTable(msgspec.Struct):
    id: str
    pattern: str
    description: str = ""
    to: str | None = None
    job: str | None = None
    channel: str | None = None
    options: dict[str, Any] = {}
    drop_headers: bool = False
    timeout: float = 30
    reply_job: str | None = None
    reply_statuses: list[int] = []


class _File(msgspec.Struct):
    url: str | None = None
    channel: str | list[str] = []
    prefix: str | None = None
    options: dict[str, Any] = {}
    weights: dict[str, float] = {}
    worker: dict[str, Any] = {}
    routes: list[RouteTable] = []
    programs: list[str] | None = None


@dataclass(frozen=True, kw_only=True, repr=False)  # a repr would show the URL's password
class Config:
    """What nobody gave is None or empty, so that a Worker can keep its own."""

    given_url: str | None
    channels: list[str]
    prefix: str | None
    options: dict[str, Any]  # for the URL's driver or handler
    weights: dict[str, float]
    worker: dict[str, Any]  # fields of WorkerSettings
    routes: list[RouteTable]
    programs: list[str] | None  # for the exec job
    path: str | None
    as_json: bool

    @classmethod
    def gather(
        cls,
        url: str | None = None,
        channels: Sequence[str] = (),
        prefix: str | None = None,
        path: str | None = None,
        as_json: bool = False,
    ) -> Self:
        if "" in (url, path, *channels):  # an unset variable in a script must not widen a purge
            raise ConfigurationError("--url, --channel or --config is empty; give it a value")
        path = path or _variable("CONFIG")
        file = _read(path) if path else _File()
        url = url or _variable("URL") or file.url
        if not channels and (names := _variable("CHANNEL")):
            channels = [name.strip() for name in names.split(",")]
        channels = channels or ([file.channel] if isinstance(file.channel, str) else file.channel)
        is_the_files_kind = not file.url or scheme_of(file.url) == scheme_of(url or "")
        return cls(
            given_url=url,
            channels=list(dict.fromkeys(channels)),
            prefix=(_variable("PREFIX") or file.prefix) if prefix is None else prefix,
            options=file.options if is_the_files_kind else {},
            weights=file.weights,
            worker=file.worker,
            routes=file.routes,
            programs=file.programs,
            path=path,
            as_json=as_json,
        )

    @property
    def url(self) -> str:
        return self.given_url or DEFAULT_URL

    def open_queue(self) -> Queue:
        return open_queue(self.url, **{"prefix": self.prefix or "", **self.options})

    def queue_instead_of(self, own: Queue) -> Queue:
        """What the configuration leaves unsaid stays as the program's author chose."""
        prefix = own.prefix if self.prefix is None else self.prefix
        # The program's own URL changes nothing, so its driver keeps the options that it has.
        if self.given_url and (self.options or self.given_url != own._connection.url):
            kept = {"codec": own.codec, "max_unpacked_bytes": own.max_unpacked_bytes}
            return replace(self, prefix=prefix, options=kept | self.options).open_queue()
        if self.options:
            raise ConfigurationError(
                "[options] cannot change a program's own queue; set url as well"
            )
        return own if prefix == own.prefix else own.with_prefix(prefix)


def scheme_of(url: str) -> str:
    return url.partition("://")[0].lower()


def parse_size(size: object) -> int:
    """Bytes, from text such as 512MB. Units are powers of 1024, and a bare number is MiB."""
    if match := _SIZE.fullmatch(str(size).strip()):
        unit = (match[2] or match[3] or "m").lower()
        if (result := int(float(match[1]) * 1024 ** "bkmgt".index(unit))) >= MIB:
            return result
    raise ConfigurationError(f"{size!r} is not a size of 1MB or more; write it as 512MB or 2GB")


def _variable(name: str) -> str | None:
    return os.environ.get(f"BATCHSENDER_{name}") or None


def _read(path: str) -> _File:
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        for key in table:
            check_name(key, _File.__struct_fields__)
        file = msgspec.convert(table, _File)
        for key in chain(*table.get("routes", ())):
            check_name(f"routes.{key}", [f"routes.{name}" for name in RouteTable.__struct_fields__])
        for channel, weight in file.weights.items():
            check_weight(channel, weight)
        file.worker = _worker_settings(file.worker)
    except OSError as error:
        raise ConfigurationError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigurationError(f"{path} is not UTF-8; save it as UTF-8") from None
    except ValueError as error:
        raise ConfigurationError(f"{path}: {error}") from None
    return file


def _worker_settings(table: dict[str, Any]) -> dict[str, Any]:
    for key in table:
        check_name(f"worker.{key}", [f"worker.{each.name}" for each in fields(WorkerSettings)])
    if "max_memory" in table:
        table["max_memory"] = parse_size(table["max_memory"])
    if isinstance(retry := table.get("retry"), dict):
        for key in retry:
            check_name(
                f"worker.retry.{key}", ["worker.retry.initial_delay", "worker.retry.max_delay"]
            )
        table["retry"] = replace(USUAL_RETRY, **retry)
    WorkerSettings(**table)
    return table
