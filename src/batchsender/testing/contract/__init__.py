"""What every driver promises, as pytest tests."""

from .admin import AdminTests
from .faults import FaultTests
from .leases import LeaseTests
from .looking import LookingTests
from .messages import MessageTests
from .order import OrderTests
from .unique import UniqueTests


class QueueContract(
    MessageTests, LeaseTests, OrderTests, UniqueTests, LookingTests, AdminTests, FaultTests
):
    """A pytest suite that checks everything a driver must do.

    Subclass it as `TestSomething`, and define a `url` fixture that returns the queue's URL. The
    other fixtures and the attributes have defaults, which a subclass may override.
    """
