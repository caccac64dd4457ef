"""An MkDocs hook that fails the build unless the API reference describes every public name.

A module is public if it has an `__all__`, unless it is listed here as internal.
"""

import re
from pathlib import Path

from mkdocs.plugins import get_plugin_logger

#: These modules, and those inside them, export names only to the rest of the package.
INTERNAL = (
    "batchsender.cli.events",
    "batchsender.handlers.aws",
    "batchsender.jobs.context",
    "batchsender.jobs.django",
    "batchsender.queues.drivers",
    "batchsender.queues.outbox",
    "batchsender.queues.worker",
)

log = get_plugin_logger("api_coverage")


def on_post_build(config):
    pages = Path(config.site_dir, "reference/api").glob("*.html")
    html = "".join(page.read_text(encoding="utf-8") for page in pages)
    headings = set(re.findall(r'<h\d id="([\w.]+)"', html))
    handler = config.plugins["mkdocstrings"].get_handler("python")
    for module in public_modules(handler.collect("batchsender", handler.get_options({}))):
        for name in module.exports:
            member = module[name]
            if member.is_module:  # A function has the name of its module, as `delivery` does.
                member = member[name]
            if member.path not in headings:
                log.warning(f"{member.path} is missing; add it to a page in docs/reference/api")
            elif not member.docstring:
                log.warning(f"{member.path} needs a docstring or, for a constant, a #: comment")


def public_modules(module):
    if module.path in INTERNAL:
        return
    if module.exports:
        yield module
    for member in module.members.values():
        if not member.is_alias and member.is_module:
            yield from public_modules(member)
