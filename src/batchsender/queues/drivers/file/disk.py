"""File operations that stay right while other processes change the same folders."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from .names import FileName

Found = tuple[str, FileName]  # with its path


def names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def walk(folder: str, *, prune: bool = False) -> Iterator[Found]:
    """The messages below `folder`, in order. It lists a folder only when it gets there."""
    for name in names_in(folder):
        path = f"{folder}/{name}"
        if file_name := FileName.parse(name):
            yield path, file_name
        elif name.isdecimal():
            yield from walk(path, prune=prune)
            if prune:
                remove_if_empty(path)


def walk_from(folder: str, digits: str) -> Iterator[Found]:
    """As `walk`, less the branches before that of the time whose digits are given."""
    for name in names_in(folder):
        path = f"{folder}/{name}"
        if file_name := FileName.parse(name):
            yield path, file_name
        elif name.isdecimal() and name >= digits[: len(name)]:
            yield from walk_from(path, digits[len(name) :] if digits.startswith(name) else "")


def remove_if_empty(folder: str) -> None:
    with suppress(OSError):
        os.rmdir(folder)


def make_folders(folder: str) -> None:
    """Unlike `os.makedirs`, it makes the parents private too."""
    if not os.path.isdir(parent := os.path.dirname(folder)):
        make_folders(parent)
    with suppress(FileExistsError):
        os.mkdir(folder, 0o700)


def rename(source: str, target: str) -> bool:
    """False if another process was first."""
    try:
        os.replace(source, target)
    except FileNotFoundError:
        return False
    return True


def move(source: str, target: str) -> bool:
    """As `rename`, and it makes the target's folder, which others may prune at any moment."""
    for _ in range(100):
        if rename(source, target):
            return True
        if not os.path.lexists(source):
            return False
        with suppress(FileNotFoundError):
            make_folders(os.path.dirname(target))
    raise OSError(f"cannot make the folder {os.path.dirname(target)}; is it a broken link?")


def remove(path: str) -> bool:
    try:
        os.unlink(path)
    except FileNotFoundError:
        return False
    return True


def write_new(path: str, data: bytes) -> None:
    """Synced, or a power cut after the rename could leave an empty file in a message's place."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync_folders(paths: Iterable[str], top: str) -> None:
    """Make the names of these files last, and those of their folders up to `top`."""
    while paths := {os.path.dirname(path) for path in paths if path != top}:
        for folder in paths:
            with suppress(FileNotFoundError):  # consumed already
                descriptor = os.open(folder, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
