"""A synchronous service that takes events over HTTP and ships them to RabbitMQ.

    AMQP_URL=amqp://localhost/ gunicorn flask_service:app --chdir examples --workers 4 --preload

It needs no hook. Each worker starts its own sender on first use, and drains it as it exits.
"""

import os

from flask import Flask, request

from batchsender import BlockingSender, BufferFull, InvalidMessage, SenderClosed, SenderSettings
from batchsender.handlers.rabbitmq import RabbitMQHandler

sender = BlockingSender(SenderSettings.from_env(), name="web")
sender.add_message_handler(RabbitMQHandler(os.environ["AMQP_URL"], declare=True))
sender.set_channel_weight("orders", 3)

app = Flask(__name__)


@app.post("/clicks")
def record_click():
    sender.enqueue(request.get_json(), "clicks")
    return "", 202


@app.post("/orders")
def record_order():
    sender.put(request.get_json(), "orders", timeout=2)  # an order is worth a wait for room
    return "", 202


@app.get("/ready")
def readiness():
    return "", 204 if sender.health().is_flowing else 503


@app.errorhandler(BufferFull)
@app.errorhandler(SenderClosed)
def ask_to_come_back(error):
    return {"detail": "busy"}, 503, {"Retry-After": "1"}


@app.errorhandler(InvalidMessage)
def refuse(error):
    return {"detail": str(error)}, 422
