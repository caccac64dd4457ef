"""Relays the events of outbox_service.py to Kinesis and to RabbitMQ:

    batchsender work outbox_relay:relay --ordered

Run as many as you like. Each destination has its own channel, so an outage of one does not hold up
the other. The region and credentials come from the usual AWS settings.
"""

import os

from batchsender.handlers.kinesis import KinesisHandler
from batchsender.handlers.rabbitmq import RabbitMQHandler
from batchsender.queues import Worker, open_queue

stream = KinesisHandler(os.environ.get("KINESIS_STREAM", "payments"))
broker = RabbitMQHandler(os.environ.get("AMQP_URL", "amqp://localhost/"), declare=True)

relay = Worker(open_queue(os.environ.get("DATABASE_URL", "postgresql://localhost/ledger")))
relay.add_message_handler(stream, "analytics")
relay.add_message_handler(broker, "billing")  # to the RabbitMQ queue of that name
