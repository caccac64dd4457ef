"""A service that takes events over HTTP and ships them to RabbitMQ.

    AMQP_URL=amqp://localhost/ uvicorn fastapi_service:app --app-dir examples

On SIGTERM uvicorn finishes its requests and ends the lifespan, which drains the sender.
"""

import os
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from batchsender import BufferFull, InvalidMessage, QueueMessageSender, SenderClosed, SenderSettings
from batchsender.handlers.rabbitmq import RabbitMQHandler
from batchsender.prometheus import register

sender = QueueMessageSender(SenderSettings.from_env(), name="web")
sender.add_message_handler(RabbitMQHandler(os.environ["AMQP_URL"], declare=True))
sender.set_channel_weight("orders", 3)
register(sender)

app = FastAPI(lifespan=sender.lifespan)


@app.post("/clicks", status_code=202)
async def record_click(click: dict[str, Any]) -> None:
    sender.enqueue(click, "clicks")


@app.post("/orders", status_code=202)
def record_order(order: dict[str, Any]) -> None:
    # FastAPI runs a plain function in a thread, which can afford to wait for room.
    sender.put_blocking(order, "orders", timeout=2)


@app.get("/metrics")
def metrics() -> Response:
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)


@app.exception_handler(BufferFull)
@app.exception_handler(SenderClosed)
async def ask_to_come_back(request: Request, error: Exception) -> Response:
    return JSONResponse({"detail": "busy"}, status_code=503, headers={"Retry-After": "1"})


@app.exception_handler(InvalidMessage)
async def refuse(request: Request, error: Exception) -> Response:
    return JSONResponse({"detail": str(error)}, status_code=422)
