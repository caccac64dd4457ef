"""What the workers in this folder run: it appends each payload to handled.jsonl."""

import json


def handle(messages):
    lines = "".join(json.dumps(message.payload) + "\n" for message in messages)
    with open("handled.jsonl", "ab", buffering=0) as file:  # one write, since workers share it
        file.write(lines.encode())
