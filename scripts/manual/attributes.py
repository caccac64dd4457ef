"""A Griffe extension that keeps the way attributes are implemented out of the API reference."""

import griffe


class PlainAttributes(griffe.Extension):
    def on_class_members(self, *, cls, **_):
        """List an attribute that the constructor sets only if it has a `#:` comment."""
        for name, member in list(cls.members.items()):
            if not member.is_alias and member.labels == {"instance-attribute"} and member.value:
                member.value = None
                if not member.docstring:
                    del cls.members[name]

    def on_attribute(self, *, attr, **_):
        attr.labels -= {"class-attribute", "instance-attribute", "module-attribute"}
        if str(attr.value).startswith("_"):  # A private descriptor tells the reader nothing.
            attr.value = None
