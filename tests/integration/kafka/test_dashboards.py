"""A real worker and indexer, a real Prometheus and OpenSearch, and every query that Grafana would send them."""

import math
import re
import time

import orjson

from mentionflow.settings import Settings
from tests.support.http_client import require_program
from tests.support.kafka_harness import MENTIONFLOW
from tests.support.monitoring_stack import (
    CHECKOUT,
    DEPLOY,
    load_deploy_file,
    read_compose_config,
    run_program,
    run_prometheus,
)
from tests.support.servers import wait_until

SAMPLES = (CHECKOUT / "worker" / "mentionflow" / "cli" / "samples.jsonl").read_bytes().splitlines()
CATALOG = "id,name,type\nnissan,Nissan,company\ncorolla,Corolla,product\n"
SOURCES = {
    item["type"]: item for item in load_deploy_file("grafana/provisioning/datasources/mentionflow.yaml")["datasources"]
}


def load_dashboard(name, source_type):
    """Return the dashboard's variables, and the queries of all its panels."""
    dashboard = orjson.loads((DEPLOY / "grafana" / "dashboards" / f"{name}.json").read_bytes())
    variables, panels = dashboard["templating"]["list"], dashboard["panels"]
    for part in [*variables, *panels]:
        assert part["datasource"] == {"type": source_type, "uid": SOURCES[source_type]["uid"]}
    return variables, [target for panel in panels for target in panel["targets"]]


def test_dashboards_every_query_returns_data(kafka, opensearch, tmp_path):
    (tmp_path / "catalog.csv").write_text(CATALOG)
    services = read_compose_config()["services"]
    worker = kafka.start_process([*MENTIONFLOW, *services["worker"]["command"]], catalog=tmp_path / "catalog.csv")
    indexer = kafka.start_process([*MENTIONFLOW, *services["indexer"]["command"]], opensearch_url=opensearch.url)
    ports = [re.search(r"port (\d+)", item.wait_until_ready().log)[1] for item in (worker, indexer)]
    targets = {"worker:9464": f"127.0.0.1:{ports[0]}", "indexer:9464": f"127.0.0.1:{ports[1]}"}

    with run_prometheus(tmp_path, targets) as prometheus:
        queries = [target["expr"] for target in load_dashboard("operations", "prometheus")[1]]

        def has_data_for_all_panels():
            kafka.send_records([*map(orjson.loads, SAMPLES), b"not JSON"])  # A rate needs traffic between two scrapes.
            time.sleep(1)
            queries[:] = [query for query in queries if not has_finite_value(prometheus, query)]
            print("Still without data:", queries)
            return not queries

        wait_until(has_data_for_all_panels, "data for every panel")
        [rules] = prometheus("rules")["groups"]
        assert "err" not in {rule["health"] for rule in rules["rules"]}
        scraped = set(prometheus("label/__name__/values"))

    # A rule on a misspelled metric would pass its own test, and never fire.
    alerted = set(re.findall(r"mentionflow_\w+", (DEPLOY / "prometheus" / "alerts.yml").read_text()))
    assert alerted - scraped == {"mentionflow_process_up"}  # That comes with --processes.
    manual = (CHECKOUT / "docs" / "operations.md").read_text()
    for process in (worker, indexer):
        exposed = process.get("/metrics")[1]
        run_program(require_program("promtool"), "check", "metrics", stdin=exposed)
        names = re.findall(r"^# TYPE mentionflow_(\w+)(?<!_created) ", exposed, re.MULTILINE)
        assert [name for name in names if f"`{name}`" not in manual] == []
    check_brands_dashboard(opensearch, kafka.namespace)


def has_finite_value(prometheus, query):
    results = prometheus("query", query=query.replace("$__rate_interval", "1m"))["result"]
    return any(math.isfinite(float(result["value"][1])) for result in results)


def check_brands_dashboard(opensearch, index):
    options = SOURCES["grafana-opensearch-datasource"]["jsonData"]
    assert options["database"] == Settings().index
    wait_until(lambda: len(opensearch.get_documents(index)) == len(SAMPLES) - 1, "the English samples to be indexed")
    [variable], targets = load_dashboard("brands", "grafana-opensearch-datasource")

    def run_search(query, aggregations):
        period = {"range": {options["timeField"]: {"gte": "now-24h", "lte": "now"}}}
        filters = [period, {"query_string": {"query": query, "analyze_wildcard": True}}]
        body = {"size": 0, "query": {"bool": {"filter": filters}}, "aggs": aggregations}
        return opensearch.request("POST", f"/{index}/_search", body)

    def run_query(target, selected_names):
        return run_search(target["query"].replace("${name:lucene}", selected_names), build_aggregations(target))

    for target in targets:
        assert has_values(run_query(target, variable["allValue"])["aggregations"]), target
    choices = run_search("*", {"names": {"terms": {"field": orjson.loads(variable["query"])["field"], "size": 100}}})
    assert "Nissan" in [bucket["key"] for bucket in choices["aggregations"]["names"]["buckets"]]
    assert run_query(targets[0], '("Nissan" OR "No Such Name")')["hits"]["total"]["value"] == 1


def build_aggregations(target):
    """Build them as Grafana's plugin does: each bucket inside the previous one, and the metrics innermost."""
    inner = {
        item["id"]: {item["type"]: {"field": item["field"]}} for item in target["metrics"] if item["type"] != "count"
    }
    for bucket in reversed(target["bucketAggs"]):
        settings = bucket["settings"]
        if bucket["type"] == "terms":
            options = {"size": int(settings["size"]), "order": {settings["orderBy"]: settings["order"]}}
        else:
            options = {"fixed_interval": "15m", "min_doc_count": int(settings["min_doc_count"])}
        inner = {bucket["id"]: {bucket["type"]: {"field": bucket["field"], **options}, "aggs": inner}}
    return inner


def has_values(level):
    parts = [part for part in level.values() if isinstance(part, dict)]
    return level.get("doc_count", 1) > 0 and all(
        any(map(has_values, part["buckets"])) if "buckets" in part else part["value"] > 0 for part in parts
    )
