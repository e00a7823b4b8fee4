"""The commands in docs/tutorial.md, and the spreadsheet and correction cases around them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.kafka_harness import MENTIONFLOW, build_environment

TUTORIAL = (Path(__file__).parents[3] / "docs/tutorial.md").read_text()
FIELDS = "id=Post,content=Message,created_at=Date"


def test_tutorial_commands_produce_documented_output(search_deployment, tmp_path):
    kafka = search_deployment.kafka
    settings = {
        "bootstrap_servers": kafka.address,
        "namespace": kafka.namespace,
        "opensearch_url": search_deployment.opensearch.url,
    }
    variables = build_environment(**settings) | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "no_proxy": "*",
    }
    _, columns, suggest, push, start, search, correct, products, chart = re.findall(r"```sh\n(.*?)```", TUTORIAL, re.S)
    fields = re.search(r"FIELDS=(\S+)", columns)[1]

    def run_script(commands):
        command, script_variables = ["sh", "-ec", commands], variables | {"FIELDS": fields}
        result = subprocess.run(
            command, cwd=tmp_path, env=script_variables, capture_output=True, text=True, timeout=300
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def match_documented_rows(output):
        rows = [" +".join(map(str, json.loads(line).values())) for line in output.splitlines() if '"posts"' in line]
        return [bool(re.search(row, TUTORIAL)) for row in rows]

    assert "[@FordHelp COMPANY]" in run_script(columns + suggest + push)
    assert f"```csv\n{(tmp_path / 'brands.csv').read_text()}```" in TUTORIAL
    kafka.start_process([*MENTIONFLOW, "run"])
    indexer = search_deployment.start_indexer()
    run_script(start.splitlines()[-1])
    kafka.wait_until_caught_up()
    search_deployment.wait_for_contents(indexer)
    output = run_script(search)
    assert [json.loads(line).get("id") for line in output.splitlines()[:4]] == ["106", "104", "103", "106"]
    assert match_documented_rows(output) == [True] * 3
    assert run_script(products) == ""
    run_script(correct)
    search_deployment.wait_for_contents(indexer)
    assert match_documented_rows(run_script(products)) == [True]
    brands = json.loads(run_script(chart.replace("/mentions/", f"/{search_deployment.index}/")))["aggregations"][
        "brands"
    ]["buckets"]
    by_day = {brand["key"]: [day["doc_count"] for day in brand["days"]["buckets"]] for brand in brands}
    assert by_day == {"ford": [1, 2], "nissan": [2, 0, 1], "toyota": [1, 1, 1]}


def test_send_ambiguous_csv_date_requires_field_order(kafka):
    def send_table(*flags):
        table = "Post,Message,Date\n1,hi,01/05/2026 09:30\n2,ho,14/05/2026\n"
        result = kafka.run_command("send", "-", "--fields", FIELDS, *flags, stdin=table)
        return result.stderr, {record.key: json.loads(record.value)["created_at"] for record in kafka.read_topic("raw")}

    message, sent = send_table()
    assert re.search("line 2.*'01/05/2026 09:30'.*--day-first or --month-first", message)
    assert sent == {}
    assert send_table("--day-first")[1] == {b"1": "2026-05-01T09:30:00Z", b"2": "14/05/2026"}
    assert send_table("--month-first")[1][b"1"] == "2026-01-05T09:30:00Z"


def test_feedback_keeps_corrections_of_different_spans_in_one_text(kafka):
    entities = ["blorp=gadgit", "wizzle=product", "Blorp=product"]
    messages = [
        kafka.run_command("feedback", "--text", "a blorp and a wizzle", "--entity", entity).stderr
        for entity in entities
    ]
    assert ["'gadgit'" in message for message in messages] == [True, False, False]
    corrections = map(json.loads, kafka.run_command("feedback", "--list").stdout.splitlines())
    spans = sorted((span["text"], span["type"]) for correction in corrections for span in correction["entities"])
    exported = kafka.run_command("feedback", "--export", fields=FIELDS)  # --fields does not apply to corrections.
    assert len(exported.stdout.splitlines()) == 2, exported.stderr
    assert spans == [("blorp", "product"), ("wizzle", "product")]
