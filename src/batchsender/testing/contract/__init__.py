"""What every driver promises, as pytest tests."""

from .admin import AdminTests
from .faults import FaultTests
from .messages import MessageTests
from .order import OrderTests


class QueueContract(MessageTests, OrderTests, AdminTests, FaultTests):
    """Subclass it as `TestSomething`, with a `url` fixture. `Base` has what else can be set."""
