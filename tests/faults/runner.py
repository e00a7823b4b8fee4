"""Runs a scenario, waits for the group to recover, and audits the result."""

import time
import traceback
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from kafka.errors import KafkaError

from tests.support.kafka_harness import Deployment

from .audit import OUTPUTS, Audit, audit_topics, count_wrong_documents
from .scenario_run import INDEXED, ScenarioRun, Servers
from .scenarios import SCENARIOS, Scenario


@dataclass
class Result:
    name: str
    records: int
    seconds: float = 0
    backlogs: list[int] = field(default_factory=list)
    restarts: int = 0
    audit: Audit | None = None
    wrong_documents: int | None = None
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def run_scenario(name: str, servers: Servers, log_directory: Path, records: int | None = None, seed: int = 0) -> Result:
    """Run one scenario. The processes' logs, and the traceback of any exception, go to `log_directory`."""
    result = Result(name, records or SCENARIOS[name].records)
    try:
        _run_and_audit(SCENARIOS[name], servers, log_directory, seed, result)
    except Exception as error:  # The other scenarios should still run.
        result.problems.append(str(error).partition("\n")[0] or repr(error))
        (log_directory / "scenario.log").write_text(traceback.format_exc())
    return result


def _run_and_audit(scenario: Scenario, servers: Servers, log_directory: Path, seed: int, result: Result) -> None:
    nodes = servers.cluster if scenario.on_cluster else [servers.broker]
    opensearch = servers.opensearch if scenario.indexes else None
    started_at = time.monotonic()
    with closing(Deployment(",".join(node.address for node in nodes), log_directory)) as kafka:
        run = ScenarioRun(kafka, servers, result.records, seed)
        try:
            scenario.inject_faults(run)
            run.finish_load()
            result.audit = audit = audit_topics(kafka, run.load)
            if opensearch:
                run.wait_for_commit("indexers", kafka.sum_end_offsets(*INDEXED))
                result.wrong_documents = count_wrong_documents(opensearch, kafka.namespace, run.load, audit)
        finally:
            result.backlogs, result.restarts, result.notes = run.backlogs, run.restart_count, run.notes
            result.seconds = time.monotonic() - started_at
            _delete_resources(run, scenario)
    result.problems += run.problems + _find_problems(result, audit, scenario, run.is_full)


def _find_problems(result: Result, audit: Audit, scenario: Scenario, is_full: bool) -> list[str]:
    counts = {"lost": audit.lost, "misplaced": audit.misplaced, "stale": audit.stale}
    counts |= {"wrong in the index": result.wrong_documents, "repeated": not scenario.may_repeat and audit.repeats}
    problems = [f"{count:,} {description}" for description, count in counts.items() if count]
    if not (all if is_full else any)(result.backlogs):
        problems.append("a fault was injected with no backlog")
    return problems


def _delete_resources(run: ScenarioRun, scenario: Scenario) -> None:
    """Delete the topics and indexes, so that a restarted server need not recover them."""
    kafka = run.kafka
    for process in kafka.workers:
        process.kill()
    run.load.close()
    with suppress(KafkaError, OSError):
        kafka.admin.delete_topics(list(map(kafka.get_topic_name, ("raw", *OUTPUTS))))
        if scenario.indexes:
            run.servers.opensearch.request("DELETE", f"/{kafka.namespace}*?expand_wildcards=all")
