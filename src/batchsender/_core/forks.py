"""A forked child inherits its parent's messages, locks and sockets, and may use none of them."""

import os
from typing import Protocol
from weakref import WeakValueDictionary


class _Renewable(Protocol):
    def _after_fork(self) -> None: ...


_renewables: WeakValueDictionary[int, _Renewable] = WeakValueDictionary()
_inherited: list[object] = []


def renew_after_fork(owner: _Renewable) -> None:
    """Have `owner._after_fork()` called in each child, before the child has a second thread."""
    _renewables[id(owner)] = owner


def keep_inherited(thing: object) -> None:
    """Never finalize it: to close a connection here would close it for the parent too."""
    _inherited.append(thing)


def _renew_all() -> None:
    for owner in list(_renewables.values()):
        owner._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
