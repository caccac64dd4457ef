"""What `manage.py` would do before a project's code is imported."""

import logging
import os
import sys


def set_up() -> None:
    """Set Django up if the environment names its settings, unless that has been done."""
    if not os.environ.get("DJANGO_SETTINGS_MODULE") or _is_set_up():
        return
    import django

    ours = [
        logger
        for name, logger in logging.root.manager.loggerDict.items()
        if name.partition(".")[0] == "batchsender" and isinstance(logger, logging.Logger)
    ]
    django.setup()
    # A LOGGING setting disables the loggers that exist already, unless it says otherwise.
    for logger in ours:
        logger.disabled = False


def import_jobs_modules() -> None:
    """Import the `jobs` module of each installed app, so that its jobs are registered."""
    if _is_set_up():
        from django.utils.module_loading import autodiscover_modules

        autodiscover_modules("jobs")


def _is_set_up() -> bool:
    return "django.apps" in sys.modules and sys.modules["django.apps"].apps.ready
