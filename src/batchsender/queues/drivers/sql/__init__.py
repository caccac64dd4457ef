"""`postgresql://`, `mysql://`, `mariadb://` and `dialect+client://`, through SQLAlchemy."""

from ...._core.errors import needs_extra

with needs_extra("sql"):
    from .driver import SqlDriver

__all__ = ["SqlDriver"]
