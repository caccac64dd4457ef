"""The alert rules and the dashboard in examples/monitoring."""

import asyncio
import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from prometheus_client import CollectorRegistry

from batchsender.jobs import Jobs
from batchsender.prometheus import register
from batchsender.queues import open_queue

from .jobs.support import stored
from .queues.workers import make_worker, running
from .support.helpers import make_sender
from .support.processes import require
from .support.virtual_time import run_repeatably

FOLDER = Path(__file__).parents[1] / "examples/monitoring"


def promtool(*arguments):
    result = subprocess.run([require("promtool"), *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def rules():
    groups = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]


def dashboard_queries():
    """As Grafana would send them."""
    dashboard = json.loads((FOLDER / "dashboard.json").read_text())
    variables = [each for each in dashboard["templating"]["list"] if each["type"] == "query"]
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    for variable in variables:
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        queries.append(f"group by ({label}) ({selector})")
    values = {"__rate_interval": "1m", **{each["name"]: each["allValue"] for each in variables}}
    return [re.sub(r"\$(\w+)", lambda found: values[found[1]], query) for query in queries]


@pytest.fixture
def exported(sink):
    sender, registry = make_sender(sink), CollectorRegistry()
    sender.enqueue(1, "orders")
    register(sender, registry)

    async def scrape_beside_a_worker():
        queue = open_queue("memory://")
        await queue.publish([1], "orders", delay=60)
        register(worker := make_worker(queue, sink), registry)
        jobs = Jobs("memory://")
        await jobs.queue.publish([stored("batchsender.noop")], "default")
        register(jobs_worker := jobs.worker(), registry)
        async with running(worker), running(jobs_worker):
            await asyncio.sleep(1)
            return list(registry.collect())

    return run_repeatably(scrape_beside_a_worker())


def test_the_alert_rules_pass_their_unit_tests():
    assert "SUCCESS" in promtool("test", "rules", FOLDER / "alerts_test.yml")


def test_each_rule_is_shown_to_fire_and_not_to_fire():
    tests = yaml.safe_load((FOLDER / "alerts_test.yml").read_text())["tests"]
    checks = [check for test in tests for check in test["alert_rule_test"]]
    shown = {(check["alertname"], bool(check["exp_alerts"])) for check in checks}
    assert shown == {(rule["alert"], fires) for rule in rules() for fires in (True, False)}


def test_every_query_of_the_dashboard_is_valid(tmp_path):
    records = [{"record": f"query{n}", "expr": q} for n, q in enumerate(dashboard_queries())]
    file = tmp_path / "queries.yml"
    file.write_text(json.dumps({"groups": [{"name": "dashboard", "rules": records}]}))
    assert f"SUCCESS: {len(records)} rules found" in promtool("check", "rules", file)


def test_queries_name_only_metrics_and_labels_that_are_exported(exported):
    samples = [sample for metric in exported for sample in metric.samples]
    known = {
        "job",
        "exported_job",  # Prometheus gives this name to a sample's own `job`.
        "__name__",
        *(word for sample in samples for word in [sample.name, *sample.labels]),
    }
    for query in [*dashboard_queries(), *(rule["expr"] for rule in rules())]:
        # Without its text, functions and keywords, a query's words are metrics and labels.
        names = re.sub(r'"[^"]*"|\w+\(|\b(sum|min|max|group|by|or|unless|offset)\b', " ", query)
        words = set(re.findall(r"\b[a-zA-Z_]\w*", names))
        assert words
        assert words <= known, query


def test_the_dashboard_shows_every_metric(exported):
    queries = " ".join(dashboard_queries())
    assert [metric.name for metric in exported if metric.name not in queries] == []
