"""`amqp://` and `amqps://`: RabbitMQ. Needs the `rabbitmq` extra."""

from ...._core.errors import needs_extra

with needs_extra("rabbitmq"):
    from .driver import AmqpDriver

__all__ = ["AmqpDriver"]
