"""The one folder that a queue owns, inside the folder that its URL names."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...._core.errors import ConfigurationError
from . import disk
from .names import escape, random_name, unescape

VERSION = 1
ORPHAN_SECONDS = 86400  # after which a draft's writer is surely dead

_FORMAT = b"%d\n" % VERSION


class Root:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.path = os.path.join(folder, "batchsender-queue")

    def check(self) -> bool:
        """Whether the queue is there. It raises for one that this release must not touch."""
        try:
            found = Path(self.path, "format").read_bytes()
        except FileNotFoundError:
            return False
        except NotADirectoryError:
            raise ConfigurationError(
                f"a file is in the way of {self.path}; give the URL of a folder"
            ) from None
        if found != _FORMAT:
            raise ConfigurationError(
                f"{self.path} does not have format version {VERSION}; "
                "upgrade batchsender, or use another folder"
            )
        return True

    def exists(self) -> bool:
        """Another program may have made it, to drop files in it."""
        return self.check() or os.path.isdir(self.path)

    def prepare(self) -> None:
        """Before any change that may be the first."""
        if is_new := not self.check():
            disk.make_folders(self.path)
        self._check_owner()
        if is_new:
            self._store("format", _FORMAT)

    def allow_changes(self) -> None:
        """Before a change to what is there already. It creates nothing."""
        if self.exists():
            self._check_owner()

    def _check_owner(self) -> None:
        if (owner := os.stat(self.path).st_uid) != os.geteuid():
            raise ConfigurationError(
                f"{self.path} belongs to user {owner}, who could not read what this one writes; "
                "run as that user"
            )

    def channel_path(self, channel: str) -> str:
        return f"{self.path}/channels/{escape(channel)}"

    @contextmanager
    def draft(self, data: bytes) -> Iterator[str]:
        """The path of a whole file, to be renamed into its place."""
        path = f"{self.path}/drafts/{random_name()}.draft"
        try:
            disk.make_folders(os.path.dirname(path))
            disk.write_new(path, data)
            yield path
        finally:
            disk.remove(path)

    def remove_orphans(self) -> None:
        for path in Path(self.path, "drafts").glob("*.draft"):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - ORPHAN_SECONDS:
                    path.unlink()

    def channels(self) -> list[str]:
        return list(filter(None, map(unescape, disk.names_in(f"{self.path}/channels"))))

    def set_mark(self, name: str, value: str) -> None:
        self._store(f"marks/{escape(name)}", value.encode())

    def get_mark(self, name: str) -> str | None:
        try:
            return Path(self.path, "marks", escape(name)).read_text()
        except FileNotFoundError:
            return None

    def _store(self, name: str, data: bytes) -> None:
        with self.draft(data) as draft:
            disk.move(draft, f"{self.path}/{name}")
        disk.sync_folders([f"{self.path}/{name}"], self.folder)
