"""From MODULE:OBJECT to the user's object."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from .._core.errors import ConfigurationError
from .._core.handler import describe
from ..jobs import django
from .terminal import complain


def could_be_a_target(text: str) -> bool:
    """Whether it has the form, and the program has such a module. It imports nothing."""
    package = text.partition(":")[0].partition(".")[0]
    if not _has_the_form(text) or package in sys.stdlib_module_names:
        return False
    _search_the_current_folder()
    return package in sys.modules or importlib.util.find_spec(package) is not None


def load(target: str) -> object:
    if not _has_the_form(target):
        raise ConfigurationError(
            f"{target!r} is not MODULE:OBJECT; for `worker` in shop/app.py, write shop.app:worker"
        )
    _search_the_current_folder()
    module_name, _, path = target.partition(":")
    _set_django_up()
    found = _import(module_name)
    _set_django_up()  # The module may have named the settings itself.
    with _explaining("importing the jobs modules of Django's apps"):
        django.import_jobs_modules()
    for name in path.split("."):
        if not hasattr(found, name):
            raise ConfigurationError(f"{module_name} has no {path}; check the name after the colon")
        found = getattr(found, name)
    return found


def _has_the_form(target: str) -> bool:
    module_name, _, path = target.partition(":")
    names = [*module_name.split("."), *path.split(".")]
    is_a_file = module_name.endswith(".py")
    return not is_a_file and all(name.replace("-", "_").isidentifier() for name in names)


def _search_the_current_folder() -> None:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())


def _set_django_up() -> None:
    with _explaining("setting Django up by DJANGO_SETTINGS_MODULE"):
        django.set_up()


def _import(name: str) -> object:
    with _explaining(f"importing {name}", module=name):
        return importlib.import_module(name)


@contextmanager
def _explaining(step: str, module: str = "") -> Iterator[None]:
    """Show an error of the user's code, and raise ConfigurationError in its place."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise ConfigurationError(
                f"there is no module {error.name} in {os.getcwd()} or among the installed packages"
            ) from None
        cause = show_traceback(error, (__file__, importlib.__file__, "<frozen importlib"))
        raise ConfigurationError(f"{step} failed: {cause}{_django_hint(error)}") from None


def _django_hint(error: BaseException) -> str:
    needs_django = type(error).__module__ == "django.core.exceptions"
    if needs_django and not os.environ.get("DJANGO_SETTINGS_MODULE"):
        return " Set DJANGO_SETTINGS_MODULE for this command, as manage.py does."
    return ""


def show_traceback(error: BaseException, hidden: tuple[str, ...]) -> str:
    """Print it without the frames whose paths begin so, and return its last line."""
    details = traceback.TracebackException.from_exception(error)
    details.stack[:] = [frame for frame in details.stack if not frame.filename.startswith(hidden)]
    complain(*"".join(details.format()).rstrip().split("\n"))
    return describe(error).rpartition("\n")[2]
