"""End to end with the bundled model: the worker, the indexer, `search` and `reprocess`."""

import asyncio
import json
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from mentionflow.errors import OpenSearchError, SettingsError
from mentionflow.mention import dump_json
from mentionflow.search.queries import SearchFilter, find_mentions, rank_entities
from mentionflow.settings import Settings
from tests.support.kafka_harness import MENTIONFLOW, Deployment, make_post
from tests.support.search_deployment import SearchDeployment, make_post_record

HOUR_AGO_MS = int(time.time() * 1000) - 3_600_000
PHONE_TEXT = "Apple just released a new iPhone and the battery is awful"
POSTS = [
    make_post("phone", PHONE_TEXT) | {"created_at": "Fri May 01 09:30:00 +0000 2026"},
    make_post("repost", f"RT @ada: {PHONE_TEXT}") | {"created_at": 1777714200},
    make_post("pie", "baked an apple pie with cinnamon for my grandma") | {"created_at": "3.5.2026 9:30"},
    make_post("slang", "see you 2morrow at the café") | {"thread": 10**30},
    make_post("twice", "Nissan called. I told Nissan that Nissan's service is slow"),
    make_post("syntax", "cats OR dogs \x1b[2J [bold]"),
    make_post("brand", "my zorvex kettle broke after a week"),
    make_post("edited", "the zorvex kettle is great"),
    make_post("edited", "the zorvex kettle leaks"),
    make_post("deleted", "the zorvex kettle is a private matter"),
    {"id": "deleted", "deleted": True},
    make_post("dutch", "Mijn nieuwe waterkoker is na een week al kapot, wat een teleurstelling"),
]


@pytest.fixture(scope="module")
def indexed_posts(broker, opensearch, tmp_path_factory):
    """All posts have one timestamp, so only their offsets order the versions."""
    directory = tmp_path_factory.mktemp("indexed_posts")
    with closing(Deployment(broker.address, directory)) as kafka:
        kafka.create_topic("raw")
        deployment = SearchDeployment(kafka, opensearch)
        kafka.send_records([make_post("old", "a zorvex kettle from long ago")], timestamp_ms=HOUR_AGO_MS - 86_400_000)
        kafka.send_records([*map(dump_json, POSTS), b"{"], key=b"one partition", timestamp_ms=HOUR_AGO_MS)
        worker, indexer = kafka.start_process([*MENTIONFLOW, "run"]), deployment.start_indexer()
        kafka.wait_until_caught_up()
        worker.kill()
        deployment.produce([make_post_record("annotated", annotations={"profanity": True, "topic": {"label": "a=b"}})])
        deployment.wait_for_contents(indexer)
        yield deployment, indexer, Settings(opensearch_url=opensearch.url, index=deployment.index)


def find_ids(settings, *words, **conditions):
    total, mentions = asyncio.run(find_mentions(settings, SearchFilter(*words, **conditions), 100))
    assert total == len(mentions)
    return {mention["id"] for mention in mentions}


def test_search_entity_type_excludes_other_senses(indexed_posts):
    *_, settings = indexed_posts
    assert find_ids(settings, "apple") == {"phone", "repost", "pie"}
    assert find_ids(settings, entity_name="Apple", entity_type="company") == {"phone", "repost"}


def test_search_name_and_type_match_one_entity(indexed_posts):
    *_, settings = indexed_posts
    assert (
        find_ids(settings, entity_name="IPHONE")
        == find_ids(settings, entity_name="iphone", entity_type="product")
        == {"phone", "repost"}
    )
    assert (
        find_ids(settings, entity_name="iPhone", entity_type="company") == set()
    )  # Although these posts name a company too.


def test_search_words_match_original_and_normalized_text(indexed_posts):
    *_, settings = indexed_posts
    assert (
        find_ids(settings, "tomorrow")
        == find_ids(settings, "2morrow")
        == find_ids(settings, "CAFE tomorrow")
        == {"slang"}
    )
    assert find_ids(settings, "tomorrow pie") == set()
    assert asyncio.run(find_mentions(settings, SearchFilter("tomorrow"), 1))[1][0]["thread"] == 10**30


def test_search_period_uses_created_at_in_any_format(indexed_posts):
    *_, settings = indexed_posts
    for day, expected in enumerate(["phone", "repost", "pie"], 1):
        start = datetime(2026, 5, day, 9, 30, tzinfo=UTC)
        assert find_ids(settings, since=start, until=start + timedelta(days=1)) == {expected}


def test_search_input_is_never_query_syntax(indexed_posts):
    *_, settings = indexed_posts
    assert find_ids(settings, "cats OR dogs") == {"syntax"}
    for text in ["*", "appl*", "pie OR cats", "id:pie", "/.*/", "aple~2", '"}],"match_all":{', "(", "\\", "NOT pie"]:
        assert (
            find_ids(settings, text)
            == find_ids(settings, entity_name=text)
            == find_ids(settings, entity_id=text)
            == set()
        )
    assert find_ids(settings, "-pie") == {"pie"}
    with pytest.raises(SettingsError, match="maximum is 100"):
        find_ids(settings, "word " * 101)
    assert find_ids(settings, " ".join(f"word{index}" for index in range(100))) == set()


def test_top_counts_posts_and_distinct_posts(indexed_posts):
    deployment, _, settings = indexed_posts
    companies = asyncio.run(rank_entities(settings, SearchFilter(entity_type="company"), 10))
    assert ("Apple", "company", 2, 1) in companies
    assert companies[-1] == ("Nissan", "company", 1, 1)  # It occurs three times, in one post.
    products = asyncio.run(rank_entities(settings, SearchFilter(entity_name="apple", entity_type="product"), 10))
    assert products == [("iPhone", "product", 2, 1)]

    arguments = ["--top", "--type", "company", "--since", "2026-05-02", "--until", "2026-05-03"]
    result = deployment.kafka.run_command("search", *arguments, opensearch_url=settings.opensearch_url)
    assert json.loads(result.stdout) == {"name": "Apple", "type": "company", "posts": 1, "distinct_posts": 1}


def test_search_terminal_output_escapes_markup(indexed_posts, cli):
    *_, settings = indexed_posts
    result = cli(
        "search", "cats", "--index", settings.index, "--opensearch-url", settings.opensearch_url, FORCE_COLOR="1"
    )
    assert "[bold]" in result.stdout
    assert "\x1b[2J" not in result.stdout
    assert "Showing 1 of 1" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "hint"), [(["--top", "--until", "2001-01-01"], "created_at"), (["--type", "brand"], "built-in")]
)
def test_search_empty_result_prints_hint(indexed_posts, cli, arguments, hint):
    *_, settings = indexed_posts
    result = cli("search", *arguments, "--index", settings.index, "--opensearch-url", settings.opensearch_url)
    assert (result.returncode, result.stdout) == (0, "")
    assert result.stderr.startswith("Nothing found")
    assert hint in result.stderr


def test_search_annotation_filters_by_exact_value(indexed_posts):
    deployment, _, settings = indexed_posts
    arguments = ["--annotation", "profanity=true", "--annotation", "topic.label=a=b"]
    mention = json.loads(
        deployment.kafka.run_command("search", *arguments, opensearch_url=settings.opensearch_url).stdout
    )
    assert (mention["id"], "@kafka" in mention) == ("annotated", False)
    for annotation in [("profanity", "false"), ("profanity", "*"), ("*", "true"), ("absent", "true"), ("a..b", "")]:
        assert find_ids(settings, annotations=(annotation,)) == set()


def test_search_missing_index_error_names_index(opensearch):
    with pytest.raises(OpenSearchError, match="index absent does not exist"):
        find_ids(Settings(opensearch_url=opensearch.url, index="absent"))


def test_reprocess_links_new_brand_without_restoring_deletions(indexed_posts, tmp_path):
    deployment, indexer, settings = indexed_posts
    kafka = deployment.kafka
    before, committed = deployment.wait_for_contents(indexer), kafka.sum_committed_offsets()
    assert before["edited"] == "the zorvex kettle leaks"
    assert not before.keys() & {"deleted", "dutch"}
    assert find_ids(settings, entity_id="zorvex") == set()
    catalog = tmp_path / "brands.csv"
    catalog.write_text("id,name,type\nzorvex,Zorvex,company\n")
    assert kafka.run_command("catalog", "push", str(catalog)).returncode == 0

    result = kafka.run_command("reprocess", "--since", "2h", "--languages", "en,nl", "--force")
    assert "Reprocessed: 9 enriched, 1 deleted, 2 superseded" in result.stderr
    assert deployment.wait_for_contents(indexer) == before | {"dutch": POSTS[-1]["content"]}
    assert find_ids(settings, entity_id="zorvex") == {"brand", "edited"}
    values = [record.value or b"" for record in kafka.read_topic("enriched")]
    assert [sum(text in value for value in values) for text in (b"private matter", b"is great")] == [1, 1]
    assert (kafka.sum_committed_offsets(), len(kafka.read_topic("dead-letter"))) == (committed, 1)
    group = kafka.get_topic_name("workers.reprocess")
    assert sum(entry.offset for entry in kafka.admin.list_group_offsets(group)[group].values()) == committed

    assert kafka.run_command("reprocess", "--since", "2h").returncode == 0
    assert deployment.wait_for_contents(indexer) == before
