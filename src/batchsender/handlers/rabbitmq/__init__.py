"""RabbitMQ, over AMQP 0-9-1. Needs the `rabbitmq` extra."""

from ...toolkit import needs_extra

with needs_extra("rabbitmq"):
    from .handler import RabbitMQHandler
    from .headers import properties

__all__ = ["RabbitMQHandler", "properties"]
