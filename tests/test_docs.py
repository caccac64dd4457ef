"""Every Python block in the README and the manual is a program, and prints what the page says."""

import os
import re
from pathlib import Path

import pytest

from .support.helpers import run_program
from .support.kafka import MockKafka

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLE = re.compile(r"```python\n(.*?)```(?:\s+```text\n(.*?)```)?", re.DOTALL)


def examples(page):
    return EXAMPLE.findall(page.read_text())


@pytest.fixture(scope="module")
def services(rabbitmq, kinesalite, aws_server):
    aws_server.recover()
    aws_server.create_delivery_stream("clicks-archive")
    aws_server.create_log_group("/shop/web")
    aws_server.create_topic("orders.fifo")
    kinesalite.create_stream("clicks-stream", shards=2)
    with MockKafka() as kafka:
        addresses = {"AMQP_URL": rabbitmq.url, "KAFKA_SERVERS": kafka.servers}
        yield {**os.environ, **kinesalite.environment, **aws_server.endpoints, **addresses}


@pytest.mark.parametrize(
    ("source", "output"),
    [
        pytest.param(*example, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, example in enumerate(examples(page), 1)
    ],
)
def test_an_example_runs(services, tmp_path, source, output):
    assert output or "assert " in source, "show what the example prints, in a text block"
    assert run_program(source, env=services, cwd=tmp_path).stdout == output


def test_the_readmes_first_example_is_the_quickstart():
    assert examples(ROOT / "README.md")[0][0] == (ROOT / "examples/quickstart.py").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
