"""moto's SQS in this process, with the habits and faults of the real one that moto lacks."""

import io
import json
import logging
import threading

import botocore.session
from moto.server import create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

from .kinesis import client_options
from .processes import free_ports


class Moto:
    def __init__(self):
        [self.port] = free_ports(1)
        self.options = client_options(self.port)
        self.client = botocore.session.Session().create_client("sqs", **self.options)
        self._app = create_backend_app("sqs")
        self.recover()

    def recover(self):
        self.requests = []  # each as its action and parameters
        self.answer = lambda action, parameters: None  # a status and JSON data, in moto's stead
        self.entry_failure = lambda action, entry: (
            None
        )  # a code, and whether the sender is at fault

    def __enter__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        # One request at a time: moto loses messages that arrive together.
        self._server = make_server("127.0.0.1", self.port, self._serve, threaded=False)
        self._thread = threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._thread.join()

    def outage(self):
        """moto keeps nothing on disk, so it only stops listening for a while."""
        self.__exit__()
        threading.Event().wait(0.3)
        self.__enter__()

    def url_of(self, name):
        return self.client.get_queue_url(QueueName=name)["QueueUrl"]

    @Request.application
    def _serve(self, request):
        action = request.headers["X-Amz-Target"].partition(".")[2]
        parameters = json.loads(request.get_data())
        self.requests.append((action, parameters))
        if answer := self.answer(action, parameters):
            return Response(json.dumps(answer[1]), answer[0])
        passed, failed = dict(parameters), []
        if "WaitTimeSeconds" in passed:  # a long poll would stop our one thread
            passed["WaitTimeSeconds"] = 0
        for entry in parameters.get("Entries", ()):
            if failure := self.entry_failure(action, entry):
                failed.append({"Id": entry["Id"], "Code": failure[0], "SenderFault": failure[1]})
                passed["Entries"] = [each for each in passed["Entries"] if each is not entry]
        if passed.get("Entries") == []:
            return Response(json.dumps({"Successful": [], "Failed": failed}))
        body = json.dumps(passed).encode()
        changes = {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}
        response = Response.from_app(self._app, {**request.environ, **changes}, buffered=True)
        if failed:
            return Response(json.dumps({**json.loads(response.get_data()), "Failed": failed}))
        return response
