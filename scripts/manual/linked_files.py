"""An MkDocs hook that makes a page of each linked folder, and each linked file outside docs/.

So a relative link, such as `../../examples/relay.toml`, works both on GitHub and in the site.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
#: The folder of the site that holds the added pages.
FOLDER = "repository"
LINK_TARGET = re.compile(r"(?<=\]\()[^)#\s]+")


def on_files(files, config):
    unread = [Path(page.abs_src_path).resolve() for page in files.documentation_pages()]
    while unread:
        path = unread.pop()
        markdown = markdown_of(path)
        if path.is_dir() or path.suffix == ".md":
            unread += [
                target
                for link in LINK_TARGET.findall(markdown)
                if (target := target_of(link, path)) and add_page(target, files, config)
            ]
            page = files.get_file_from_path(uri_of(path))
            page.content_string = with_site_links(markdown, path)


def add_page(path, files, config):
    """Return whether the path needed a page."""
    if is_in_the_site(path) or uri_of(path) in files.src_uris:
        return False
    page = File.generated(
        config, uri_of(path), content=markdown_of(path), inclusion=InclusionLevel.NOT_IN_NAV
    )
    files.append(page)
    return True


def markdown_of(path):
    title = f"# `{path.relative_to(ROOT).as_posix()}`\n\n"
    if path.is_dir():
        names = sorted(each.name for each in path.iterdir() if is_source(each))
        return title + "".join(f"- [`{name}`]({name})\n" for name in names)
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return text
    # The fence is longer than any that the file itself is likely to hold.
    return f"{title}``````{path.suffix.removeprefix('.')}\n{text}\n``````\n"


def is_source(path):
    return not path.name.startswith(".") and path.name != "__pycache__"


def with_site_links(markdown, path):
    def rewrite(match):
        target = target_of(match[0], path)
        if target is None:  # It is a URL, or a broken link for MkDocs to report.
            return match[0]
        return posixpath.relpath(uri_of(target), posixpath.dirname(uri_of(path)) or ".")

    return LINK_TARGET.sub(rewrite, markdown)


def target_of(link, path):
    """The file or folder of the repository that a link in `path` leads to, if there is one."""
    target = ((path if path.is_dir() else path.parent) / link).resolve()
    return target if target.is_relative_to(ROOT) and target.exists() else None


def is_in_the_site(path):
    """MkDocs takes each file in docs/ by itself, but makes no page for a folder."""
    return path.is_relative_to(DOCS) and path.is_file()


def uri_of(path):
    if is_in_the_site(path):
        return path.relative_to(DOCS).as_posix()
    return f"{FOLDER}/{path.relative_to(ROOT).as_posix().removesuffix('.md')}.md"
