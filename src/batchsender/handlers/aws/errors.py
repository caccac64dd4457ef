"""What botocore's errors mean, in words that quote no record and no credential."""

from aiohttp import ClientResponseError
from botocore import exceptions

from ... import DestinationError
from ...toolkit import describe
from ..sessions import UNREADABLE

#: How the codes begin with which AWS refuses credentials. Some come with the status 400.
_REFUSAL_CODES = (
    "AccessDenied",
    "ExpiredToken",
    "IncompleteSignature",
    "InvalidClientTokenId",
    "InvalidSecurity",
    "InvalidSignature",
    "SignatureDoesNotMatch",
    "UnrecognizedClient",
)
_REFUSALS = (
    exceptions.CredentialRetrievalError,
    exceptions.NoCredentialsError,
    exceptions.SSLError,
)
_HANG_UPS = (exceptions.ConnectionClosedError, exceptions.EndpointConnectionError)


class AwsError(DestinationError):
    """An error that the service answered with. It has the code, the status and AWS's words."""

    code = ""
    status: int | None = None
    explanation = ""


class MissingRegion(DestinationError):
    """Neither the options nor the default chain name a region."""


class UnreadableReply(Exception):
    """A reply that claims success, and lacks what the service's own would have."""


def is_refusal(error: BaseException, *, has_client_certificate: bool) -> bool:
    """Whether other credentials or TLS files might help."""
    if isinstance(error, exceptions.ClientError):
        code, status = _code_and_status(error)
        return status in (401, 403) or code.startswith(_REFUSAL_CODES)
    if isinstance(error, _HANG_UPS):
        # In TLS 1.3 a server refuses a client's certificate by hanging up after the handshake.
        return has_client_certificate
    return isinstance(error, _REFUSALS)


def translate(error: Exception, service: str) -> Exception:
    if isinstance(error, exceptions.ClientError):
        code, status = _code_and_status(error)
        text = without_secrets(str(error.response.get("Error", {}).get("Message", "")))
        answer = AwsError(f"{service} answered {error.operation_name} with {code}: {text}")
        answer.code, answer.status, answer.explanation = code, status, text
        return answer
    if isinstance(error, UnreadableReply):
        return DestinationError(f"the reply from {service} is unreadable: {error}")
    cause = error.kwargs.get("error") if isinstance(error, exceptions.HTTPClientError) else None
    if isinstance(cause, ClientResponseError):  # Its text quotes the reply.
        return DestinationError(f"the reply from {service} is unreadable: {UNREADABLE}")
    kind = MissingRegion if isinstance(error, exceptions.NoRegionError) else DestinationError
    return kind(f"{service}: {describe(error)}")


def _code_and_status(error: exceptions.ClientError) -> tuple[str, int | None]:
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return error.response.get("Error", {}).get("Code") or str(status), status


def without_secrets(text: str) -> str:
    """AWS's explanation, less the parts that quote a record or a credential."""
    # A validation error reads "Value '...' at 'field' failed to satisfy constraint: ...".
    before, quote, rest = text.partition("Value '")
    if quote:
        _, at, after = rest.rpartition("' at '")
        text = f"{before}the value at '{after}" if at else f"{before}a value is not valid"
    # After its first line, a signature error quotes the session token.
    return text.partition("\n")[0]
