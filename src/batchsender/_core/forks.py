"""A forked child inherits its parent's messages, locks and sockets, and may use none of them."""

import os
from collections.abc import Callable
from types import MethodType
from typing import Any
from weakref import WeakValueDictionary

_owners: WeakValueDictionary[tuple[int, Callable[..., Any]], object] = WeakValueDictionary()
_inherited: list[object] = []


def renew_after_fork(method: Callable[[], None]) -> None:
    """Have a bound method called in each forked child, before the child has a second thread.

    Unlike `os.register_at_fork`, this does not keep the method's object alive.
    """
    if not isinstance(method, MethodType):
        raise TypeError("renew_after_fork takes a bound method, such as self._reconnect")
    _owners[id(method.__self__), method.__func__] = method.__self__


def keep_inherited(thing: object) -> None:
    """Never finalize it: to close a connection in the child would close it for the parent too."""
    _inherited.append(thing)


def _renew_all() -> None:
    for (_, function), owner in list(_owners.items()):
        function(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
