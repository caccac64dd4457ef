"""A sign-up endpoint that answers at once, and leaves the thank-you mail to a worker.

In this folder, each in a terminal of its own:

    python -m aiosmtpd -n -l localhost:8025    # a mail server that prints what it gets
    uvicorn signup_service:app
    batchsender work signup_service:jobs
    curl localhost:8000/signups --json '{"name": "Ada", "email": "ada@example.com"}'

BATCHSENDER_URL names another queue, and SMTP_URL another mail server.
"""

import os
from typing import Annotated

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from batchsender import DeliveryFailed
from batchsender.jobs import Jobs
from batchsender.jobs.hooks import MailServer

ONE_ADDRESS = r"^[A-Za-z0-9_+'-]+(\.[A-Za-z0-9_+'-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+$"
ONE_LINE = r"^[^\p{Cc}\p{Zl}\p{Zp}]+$"

jobs = Jobs(os.environ.get("BATCHSENDER_URL", "sqlite:///signups.db"))
mail_server = MailServer(os.environ.get("SMTP_URL", "smtp://localhost:8025"))
app = FastAPI()


class Signup(BaseModel):
    """Checked at the endpoint, and again in the worker."""

    name: Annotated[str, Field(pattern=ONE_LINE, max_length=100)]
    email: Annotated[str, Field(pattern=ONE_ADDRESS, max_length=254)]


@jobs.job
def thank(signup: Signup) -> None:
    # A plain function runs in a thread. If it raises, the worker tries again later.
    mail_server.send(
        sender="Example <hello@example.com>",
        to=signup.email,
        subject="Thank you for signing up",
        text=f"Hello {signup.name},\n\nThank you for signing up.\n",
    )


@app.post("/signups", status_code=202)
async def sign_up(signup: Signup) -> dict[str, str]:
    return {"job": await thank.dispatch(signup)}  # returns once the job is stored


@app.exception_handler(DeliveryFailed)
async def ask_to_come_back(request: Request, error: Exception) -> Response:
    return JSONResponse({"detail": "busy"}, status_code=503, headers={"Retry-After": "10"})


@app.exception_handler(RequestValidationError)
async def refuse(request: Request, error: RequestValidationError) -> Response:
    # FastAPI's own reply quotes the input, and fails on text that is not Unicode.
    problems = [{"loc": each["loc"], "msg": each["msg"]} for each in error.errors()]
    return JSONResponse({"detail": problems}, status_code=422)
