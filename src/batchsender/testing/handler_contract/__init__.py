"""What every handler promises, as pytest tests."""

from .delivery import DeliveryTests
from .faults import FaultTests
from .lifecycle import LifecycleTests
from .limits import LimitTests


class HandlerContract(DeliveryTests, LimitTests, LifecycleTests, FaultTests):
    """Subclass it as `TestSomething`, with the fixtures `handler`, `received` and `faults`.

    `Base` describes those, and what else can be set.
    """
