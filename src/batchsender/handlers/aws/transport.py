"""Sends a request's body that is already encoded, and returns the reply's body undecoded.

There are two paths:

- Through botocore. It serializes a one-record stand-in, and our hooks swap in the real body before
  it is signed and take the reply before it is parsed.
- Direct. The request is made from a template of an earlier one, and handed to the client's own HTTP
  session. TLS, proxies and timeouts therefore stay botocore's. No botocore event is emitted.

A request goes through botocore when its target (a stream or a topic) has no valid template, and
then leaves one. If someone has hooked or instrumented the client, every request does.
"""

# The private attributes that this module uses are botocore's, never a message's.
# ruff: noqa: SLF001

import os
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

from aiobotocore.endpoint import convert_to_response_dict
from botocore import xform_name
from botocore.awsrequest import AWSPreparedRequest, AWSRequest
from botocore.exceptions import ClientError

from .template import RequestTemplate

_BODY, _ON_SIGNED = "BatchsenderBody", "BatchsenderOnSigned"
_MOST_TEMPLATES = 1000

#: Every event that botocore emits during a call.
_EVENTS = (
    "provide-client-params",
    "before-parameter-build",
    "before-endpoint-resolution",
    "before-call",
    "request-created",
    "choose-signer",
    "before-sign",
    "before-send",
    "before-parse",
    "response-received",
    "needs-retry",
    "after-call",
    "after-call-error",
)
#: The modules of the hooks that every client has. A template holds all that they contribute.
_STANDARD_HOOKS = {
    "aiobotocore.retries.standard",
    "aiobotocore.signers",
    "botocore.handlers",
    "botocore.retries.standard",
    "botocore.useragent",
}


class Operation(NamedTuple):
    """What botocore needs in order to make a call whose bodies we write and read ourselves."""

    name: str
    #: The parameters of a small request to a target. They decide the endpoint.
    stand_in: Callable[[str], dict[str, Any]]
    #: botocore parses this in place of the real reply.
    empty_reply: bytes = b"{}"


class Transport:
    """Owns our hooks on one botocore client, and a request template for each target."""

    def __init__(self, client: Any, operation: Operation) -> None:
        self._client = client
        self._operation = operation
        scope = f"{client.meta.service_model.service_id.hyphenize()}.{operation.name}"
        self._credentials = client._get_credentials()
        self._templates: dict[str, RequestTemplate] = {}
        self._may_go_direct = (
            self._credentials is not None
            and not _has_custom_hooks(client, scope)
            # On Lambda, botocore adds a trace header that changes with each invocation.
            and "AWS_LAMBDA_FUNCTION_NAME" not in os.environ
        )
        # A client has its own copy of the hooks, so a session that the user shares is not affected.
        events = client.meta.events
        events.register(f"provide-client-params.{scope}", _move_to_context)
        events.register(f"before-call.{scope}", _swap_in_body)
        events.register_last("request-created", _report_signed)
        events.register(f"before-parse.{scope}", partial(_take_reply, operation.empty_reply))

    async def send(self, target: str, body: bytes) -> bytes:
        """Raises what botocore would."""
        if not self._may_go_direct or _is_instrumented(self._client):
            return await self._send_through_botocore(target, body, None)
        credentials = await self._credentials.get_frozen_credentials()  # This refreshes them.
        template = self._templates.get(target)
        if template and (request := template.request_for(body, credentials)):
            return await self._send_direct(request)
        keep_template = partial(self._keep_template, target, credentials)
        return await self._send_through_botocore(target, body, keep_template)

    async def _send_through_botocore(
        self, target: str, body: bytes, on_signed: Callable[[AWSRequest], None] | None
    ) -> bytes:
        call = getattr(self._client, xform_name(self._operation.name))
        reply: dict[str, bytes] = await call(
            **self._operation.stand_in(target), **{_BODY: body, _ON_SIGNED: on_signed}
        )
        return reply[_BODY]

    def _keep_template(self, target: str, credentials: Any, signed: AWSRequest) -> None:
        if template := RequestTemplate.from_request(signed, credentials):
            self._templates[target] = template
            if len(self._templates) > _MOST_TEMPLATES:
                del self._templates[next(iter(self._templates))]

    async def _send_direct(self, request: AWSPreparedRequest) -> bytes:
        response = await self._client._endpoint.http_session.send(request)
        if response.status_code < 300:
            reply: bytes = await response.content
            return reply
        operation = self._client.meta.service_model.operation_model(self._operation.name)
        error = await self._client._response_parser.parse(
            await convert_to_response_dict(response, operation), operation.output_shape
        )
        raise ClientError(error, operation.name)


def _has_custom_hooks(client: Any, scope: str) -> bool:
    hooks_for = client.meta.events._emitter._handlers.prefix_search
    return any(
        getattr(hook, "__module__", None) not in _STANDARD_HOOKS
        for event in _EVENTS
        for hook in hooks_for(f"{event}.{scope}")
    )


def _is_instrumented(client: Any) -> bool:
    """Tracing libraries wrap this method, and may do so at any time.

    A wrapper copies the method's name and module, but not its globals.
    """
    method = type(client)._make_api_call
    return type(method) is not FunctionType or method.__globals__["__package__"] != "aiobotocore"


def _move_to_context(params: dict[str, Any], context: dict[str, Any], **_: object) -> None:
    context[_BODY] = params.pop(_BODY)
    context[_ON_SIGNED] = params.pop(_ON_SIGNED)


def _swap_in_body(params: dict[str, Any], context: dict[str, Any], **_: object) -> None:
    params["body"] = context.pop(_BODY)


def _report_signed(request: AWSRequest, **_: object) -> None:
    """This is registered for every operation, because only then does it run after all others."""
    if on_signed := request.context.pop(_ON_SIGNED, None):
        on_signed(request)


def _take_reply(
    empty_reply: bytes,
    response_dict: dict[str, Any],
    customized_response_dict: dict[str, Any],
    **_: object,
) -> None:
    if response_dict["status_code"] < 300:
        customized_response_dict[_BODY] = response_dict["body"]
        response_dict["body"] = empty_reply
