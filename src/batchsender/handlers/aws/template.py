"""Signs new requests after the pattern of one that botocore has built.

Two requests of one operation to one target differ only in their body, time, id and signature.
botocore would work out the endpoint, the headers, the canonical request and the signing key anew
for each. The steps here are the last ones of AWS Signature Version 4.
"""

import hmac
import re
import time
import uuid
from hashlib import sha256
from itertools import count
from typing import Any, Self

from botocore.auth import SIGV4_TIMESTAMP, SigV4Auth
from botocore.awsrequest import AWSPreparedRequest, AWSRequest

_ALGORITHM = "AWS4-HMAC-SHA256"
_SCOPE = re.compile(rf"{_ALGORITHM} Credential=.*/(\d{{8}}/[^/]+/[^/]+/aws4_request), ")
_ADDED_AFTER_SIGNING = ("Authorization", "amz-sdk-invocation-id", "amz-sdk-request")


class RequestTemplate:
    """Owns what the requests to one target share, for one set of credentials and one UTC day.

    The signing key depends on both. The credentials' account can also decide the endpoint.
    """

    def __init__(self, signed: AWSRequest, credentials: Any, scope: str) -> None:
        self._credentials = credentials
        self._scope = scope
        self._url = signed.url
        self._headers = dict(signed.headers)
        self._authorization_start = self._headers["Authorization"].rpartition("=")[0]
        # Counting in a UUID's last group costs much less than a new UUID for each request.
        id_start = str(uuid.uuid4())[:-12]
        self._invocation_ids = (f"{id_start}{number:012x}" for number in count())
        self._day, region, service, _ = scope.split("/")

        key = f"AWS4{credentials.secret_key}".encode()
        for part in scope.split("/"):
            key = hmac.digest(key, part.encode(), sha256)
        self._keyed_hash = hmac.new(key, digestmod=sha256)

        headers = {k: v for k, v in self._headers.items() if k not in _ADDED_AFTER_SIGNING}
        bodiless = AWSRequest("POST", self._url, headers)
        canonical = SigV4Auth(credentials, service, region).canonical_request(bodiless)
        # The last line of a canonical request is the body's hash, which `_authorization` adds.
        start, label, rest = canonical.rpartition("\n")[0].partition("\nx-amz-date:")
        self._before_time = start + label
        self._after_time = rest.partition("\n")[2]

    @classmethod
    def from_request(cls, signed: AWSRequest, credentials: Any) -> Self | None:
        """Return None unless the template reproduces botocore's signature of this very request.

        That rules out other signing schemes, and credentials that have changed meanwhile.
        """
        authorization = signed.headers.get("Authorization", "")
        if not (scope := _SCOPE.match(authorization)):
            return None
        template = cls(signed, credentials, scope[1])
        ours = template._authorization(signed.data, signed.headers.get("X-Amz-Date", ""))
        return template if ours == authorization else None

    def request_for(self, body: bytes, credentials: Any) -> AWSPreparedRequest | None:
        """A signed request, or None if the credentials or the day have changed."""
        timestamp = time.strftime(SIGV4_TIMESTAMP, time.gmtime())
        if credentials != self._credentials or not timestamp.startswith(self._day):
            return None
        headers = {
            **self._headers,
            "X-Amz-Date": timestamp,
            "Authorization": self._authorization(body, timestamp),
            "amz-sdk-invocation-id": next(self._invocation_ids),
            "Content-Length": str(len(body)),
        }
        return AWSPreparedRequest("POST", self._url, headers, body, stream_output=False)

    def _authorization(self, body: bytes, timestamp: str) -> str:
        body_hash = sha256(body).hexdigest()
        canonical = f"{self._before_time}{timestamp}\n{self._after_time}\n{body_hash}"
        request_hash = sha256(canonical.encode()).hexdigest()
        signature = self._keyed_hash.copy()
        signature.update(f"{_ALGORITHM}\n{timestamp}\n{self._scope}\n{request_hash}".encode())
        return f"{self._authorization_start}={signature.hexdigest()}"
