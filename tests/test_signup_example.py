import json
import os
import subprocess
import sys
from pathlib import Path

import httpx

from .support.processes import Server, free_ports
from .support.smtp import Mailbox

EXAMPLES = Path(__file__).parents[1] / "examples"
ACCEPTED = {"ada@example.com": "Ada", "o'neil+x@example.org": "Zoë <b>{0}</b> =?utf-8?q?=0A?= 李"}
REFUSED = [
    ("ada@example.com\r\nBcc: eve@example.com", "Ada"),
    ("ada@example.com\n", "Ada"),
    ("ada@example.com, eve@example.com", "Ada"),
    ("=?utf-8?q?eve?=@example.com", "Ada"),
    ("ada@example.com", "Ada\r\nBcc: eve@example.com"),
    ("ada@example.com", "\ud800"),
    ("ada@example.com", "A" * 101),
]


def test_each_valid_signup_gets_one_mail_from_a_worker(tmp_path):
    def sign_up(email, name):
        body = json.dumps({"email": email, "name": name})
        return client.post("/signups", content=body).status_code

    [port] = free_ports(1)
    client = httpx.Client(
        base_url=f"http://127.0.0.1:{port}",
        headers={"Content-Type": "application/json"},
        timeout=30,
        trust_env=False,
    )
    with Mailbox() as mailbox, client:
        settings = {"SMTP_URL": mailbox.url, "BATCHSENDER_URL": f"sqlite:///{tmp_path}/queue.db"}
        place = {"cwd": EXAMPLES, "env": {**os.environ, **settings}}
        command = [sys.executable, "-m", "uvicorn", "signup_service:app", "--port", str(port)]
        service = Server(command, port, tmp_path / "log", **place)
        try:
            assert [sign_up(*each) for each in REFUSED] == [422] * len(REFUSED)
            assert [sign_up(*each) for each in ACCEPTED.items()] == [202, 202]
        finally:
            service.kill()  # what it has accepted is stored
        assert mailbox.mails == []
        work = ["batchsender", "work", "signup_service:jobs", "--max-idle", "0"]
        subprocess.run([sys.executable, "-m", *work], check=True, timeout=60, **place)

    assert sorted(mailbox.recipients) == [[email] for email in ACCEPTED]
    for mail in mailbox.mails:
        assert mail.get_content().startswith(f"Hello {ACCEPTED[mail['To']]},\n")
