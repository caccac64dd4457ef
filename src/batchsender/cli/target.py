"""From MODULE:OBJECT to the user's object."""

import importlib
import os
import sys
import traceback

from .._core.errors import ConfigurationError
from .._core.handler import describe
from .terminal import complain


def load(target: str) -> object:
    module_name, _, path = target.partition(":")
    names = [*module_name.split("."), *path.split(".")]
    if module_name.endswith(".py") or not all(n.replace("-", "_").isidentifier() for n in names):
        raise ConfigurationError(
            f"{target!r} is not MODULE:OBJECT; for `worker` in shop/app.py, write shop.app:worker"
        )
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    found = _import(module_name)
    for name in path.split("."):
        if not hasattr(found, name):
            raise ConfigurationError(f"{module_name} has no {path}; check the name after the colon")
        found = getattr(found, name)
    return found


def _import(name: str) -> object:
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise ConfigurationError(
                f"there is no module {error.name} in {os.getcwd()} or among the installed packages"
            ) from None
        cause = show_traceback(error, (__file__, importlib.__file__, "<frozen importlib"))
        raise ConfigurationError(f"importing {name} failed: {cause}") from None


def show_traceback(error: BaseException, hidden: tuple[str, ...]) -> str:
    """Print it without the frames whose paths begin so, and return its last line."""
    details = traceback.TracebackException.from_exception(error)
    details.stack[:] = [frame for frame in details.stack if not frame.filename.startswith(hidden)]
    complain(*"".join(details.format()).rstrip().split("\n"))
    return describe(error).rpartition("\n")[2]
