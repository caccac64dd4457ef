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
    """Subclass it as `TestSomething`, with a `url` fixture. `Base` has what else can be set."""
