import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import tracemalloc
from compression import zstd
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mentionflow.errors import InputFileError
from mentionflow.io.decoder import MentionDecoder
from mentionflow.io.files import open_input, split_records
from mentionflow.io.json_reader import split_json_values
from mentionflow.io.raw_records import TruncatedInputError, encode_input_value
from mentionflow.mention import MAX_BYTES, Mention
from mentionflow.settings import EnrichmentSettings
from tests.fuzz.targets import open_chunked

VALID_LINE = b'{"id": 1, "content": "a"}'
VALID_RECORD = {"id": "1", "content": "a"}
EXPECTED = [
    {"id": "126415614616154112", "content": 'Café, "really" ]} \\ 😍', "created_at": "2026-05-01"},
    {"id": "7", "content": "two\nlines; 3", "created_at": "2026-05-02"},
]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in EXPECTED)
TABLE = (
    'id,content,created_at\n126415614616154112,"Café, ""really"" ]} \\ 😍",2026-05-01\n7,"two\nlines; 3",2026-05-02\n'
)
NATIVE_DECODER = MentionDecoder(EnrichmentSettings())


def make_random_table(row_count):
    generator = random.Random(1)
    return b"id,text\n" + b"".join(b"%d,%.16f\n" % (index, generator.random()) for index in range(row_count))


def flip_bit(data, index):
    return (int.from_bytes(data, "little") ^ 1 << index).to_bytes(len(data), "little")


def read_file(data, chunk_size=1 << 20, **settings):
    """Return each mention's record, each error's message, and each skipped event's kind."""
    decoder = MentionDecoder(EnrichmentSettings(**settings)) if settings else NATIVE_DECODER
    items = split_records(open_chunked(data if isinstance(data, bytes) else data.encode(), chunk_size), decoder)
    results = [(item, result) for item in items for result in item.decode(decoder)]
    return [
        result.record if isinstance(result, Mention) else getattr(result, "kind", f"{item.location}: {result}")
        for item, result in results
    ]


@pytest.mark.parametrize("chunk_size", [1, 7, 1 << 20])
@pytest.mark.parametrize(
    "compress", [bytes, gzip.compress, lambda data: gzip.compress(data[:9], mtime=0) + gzip.compress(data[9:])]
)
@pytest.mark.parametrize(
    "content",
    [
        LINES,
        "\ufeff\r\n" + LINES.replace("\n", "\r\n \r\n").rstrip(),
        LINES.replace("\n", "\r"),
        json.dumps(EXPECTED),
        "\ufeff" + json.dumps(EXPECTED, indent=2, ensure_ascii=False).replace("\n", "\r\n"),
        "[\n" + LINES.replace("\n", ",\n") + "]",
        "".join(json.dumps(record, indent=2) + "\n" for record in EXPECTED),
        "".join(json.dumps([record]) + "\n" for record in [*EXPECTED]) + "[]",
        TABLE,
        TABLE.replace("\n1", "\r1").replace("\n7", "\r7").rstrip(),
        TABLE.replace("\n7,", "\n\ufeffid,content,created_at\n7.0,"),
        "\ufeffsep=;\r\nID; Content ;Created At;\r\n;;;\r\n"
        '126415614616154112; "Café, ""really"" ]} \\ 😍" ;2026-05-01;\r\n'
        ' 7;"two\nlines; 3";2026-05-02\r\n\r\n',
        'Our export\n\ncreated_at\tid\tcontent\n2026-05-01\t126415614616154112\tCafé, "really" ]} \\ 😍\n'
        '2026-05-02\t7\t"two\nlines; 3"\n',
    ],
)
def test_split_records_same_result_for_any_layout_and_chunking(content, compress, chunk_size):
    assert read_file(compress(content.encode()), chunk_size) == EXPECTED


@pytest.mark.parametrize("content", ["", "\n \n", "[]", "[\n]\n", "id,content\n", "\ufeff"])
def test_split_records_empty_file_yields_nothing(content):
    assert read_file(content) == []


@pytest.mark.parametrize("first", ["nonsense", "{", "{oops", "[]", "[1, 2]", '"a"', "null", "[" * 500, "a,b"])
def test_json_lines_invalid_first_line_affects_no_other(first):
    error, *rest = read_file(first.encode() + b"\n" + VALID_LINE + b'\n\n{"id": "\n' + VALID_LINE)
    assert error.startswith("line 1: ")
    assert [rest[0], rest[1][:22], rest[2]] == [VALID_RECORD, "line 4: not valid JSON", VALID_RECORD]


def test_json_lines_unicode_separator_does_not_end_line():
    assert read_file('{"id": 1, "content": "a\u2028b\x85c"}\n')[0]["content"] == "a\u2028b\x85c"


def test_json_array_invalid_item_affects_no_other():
    results = read_file(
        b'// saved by hand\n[{"id": 1, "content": "a"}, null,\n{"id": 2,\n}, "x,]", [3],\n' + VALID_LINE + b"]"
    )
    assert [result if result == VALID_RECORD else result.partition(":")[0] for result in results] == [
        *("line 1", VALID_RECORD, "line 2, item 2", "line 3, item 3", "line 4, item 4", "line 4, item 5", VALID_RECORD)
    ]


def test_json_array_keeps_big_integers():
    assert read_file(f'[{{"id": {2**70}, "content": "", "n": {2**70}}}]') == [
        {"id": str(2**70), "content": "", "n": 2**70}
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[" + VALID_LINE + b",\n" + VALID_LINE[:-3], "line 2: the file ends inside this value"),
        (b"[" + VALID_LINE + b",", "line 1: the file ends inside the array"),
        (b'id,content\n1,a\n2,"open\n3,b\n', "line 3: a quotation mark opens here"),
        (b'id,content\n1,a\n2,"open\n3,"b"\n', "the row runs to line 4"),
        (b'id,content\n1,a\n2,"Best" says he\n', "line 3: a quotation mark opens here"),
        (b"id,content\n1,a\n2,b, c\n", "line 3: a value has no column heading"),
        (b"id,content\n1,a\n2,caf\xe9\n", "line 3: not UTF-8"),
        (b"id,content\n1,a\n1.26416E+17,b\n", "line 3: the id was rounded to 1.26416E+17"),
        (b"id,content\n1,a\n126415614616154112.0,b\n", "line 3: the id was rounded"),
        (b"id,content,deleted\n1,a,\n2,b,maybe\n", 'line 3: "deleted" must be true or false'),
        (b"id,content\n1,a\nstray text\n", 'line 3: the mention has no "content"'),
    ],
)
def test_split_records_error_names_line_and_cause(content, message):
    first, error = read_file(content)
    assert first == VALID_RECORD
    assert message in error


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\nTweetId,TweetText\n1,a\n", "line 2: 'TweetId,TweetText' is neither JSON nor a CSV header.*--fields"),
        (b"Export\nID;Body\n1;a\n", "line 2: the header has no column 'content', only 'id', 'Body'.*--fields"),
        (b"id,content,Content\n", "the column 'content' occurs twice"),
        (TABLE.encode("utf-16"), "not UTF-8"),
        (LINES.encode("utf-16"), "not UTF-8"),
        (b"PK\x03\x04\x14\x00", "gzip, zstd, bzip2 and xz"),
    ],
)
def test_split_records_unknown_format_raises(content, message):
    with pytest.raises(InputFileError, match=message):
        read_file(content)


def test_csv_missing_mapped_column_is_named():
    with pytest.raises(InputFileError, match="line 1: the header has no column 'Date', only 'Key', 'Body', 'Day'"):
        read_file("Key,Body,Day\n1,a,\n", fields="id=Key,content=Body,created_at=Date")


def test_field_mapping_input_with_raw_field_is_converted():
    [record] = read_file('{"id": "1", "raw": {"id": "1", "body": "hi"}}', fields="content=raw.body")
    assert record["content"] == "hi"


def test_field_mapping_converted_record_with_rewritten_date_is_unchanged():
    record = {"id": "1", "content": "a", "created_at": "2026-05-01", "raw": {"Key": 1, "Body": "a", "Day": "1/5/26"}}
    assert read_file(json.dumps(record), fields="id=Key,content=Body,created_at=Day") == [record]


def test_csv_reads_deletions_empty_and_long_texts_and_index_column():
    assert read_file(f",id,text,deleted,note\n0,1,,TRUE,\n1,2,,no, x \n2,3,{'a' * 200_000},,\n") == [
        {"id": "1", "deleted": True},
        {"1": "1", "id": "2", "text": "", "deleted": False, "note": " x "},
        {"1": "2", "id": "3", "text": "a" * 200_000},
    ]


def test_csv_columns_match_by_name_or_number():
    [named] = read_file("tweetid,Tweet.Text,Topic\n5,hi,x\n", fields="id=TweetId,content=tweet.text")
    assert named == {"id": "5", "content": "hi", "raw": {"TweetId": "5", "tweet.text": "hi", "Topic": "x"}}
    numbered = read_file("5;a, b;x\n6;c;y\n", fields="id=1,content=2")
    assert [(record["id"], record["content"]) for record in numbered] == [("5", "a, b"), ("6", "c")]
    hashed = read_file("tweet\na; b\nc\na; b\n", fields="id=@hash,content=tweet")
    assert [record["content"] for record in hashed] == ["a; b", "c", "a; b"]
    assert hashed[0]["id"] == hashed[2]["id"] != hashed[1]["id"]


def test_server_sent_events_are_read_for_mastodon():
    stream = ':)\n\nevent: update\ndata: {"id": "5", "content": "<p>é</p>"}\n\n:thump\nevent: delete\ndata: 5\n\n'
    post, deletion, other = read_file(stream + "event: filters_changed\ndata: undefined\n", format="mastodon")
    assert (post["id"], post["content"]) == ("mastodon:5", "é")
    assert (deletion["id"], deletion["deleted"], other) == ("mastodon:5", True, "notice")


@given(st.lists(st.text(), max_size=5), st.sampled_from(",;\t"), st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]))
def test_csv_round_trip_preserves_any_text(texts, delimiter, quoting):
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter, quoting=quoting).writerows([("id", "content"), *enumerate(texts)])
    assert [record["content"] for record in read_file(table.getvalue(), chunk_size=5)] == texts


json_values = st.recursive(
    st.none() | st.integers() | st.text('"\\[]{},\n é'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('"\\}', max_size=2), inner, max_size=3),
    max_leaves=8,
)


@given(st.lists(json_values, max_size=4), st.sampled_from([None, 1]), st.integers(1, 9))
def test_split_json_values_yields_items_of_any_array(values, indent, chunk_size):
    data = json.dumps(values, indent=indent).encode()
    items = split_json_values(data[start : start + chunk_size] for start in range(0, len(data), chunk_size))
    assert [json.loads(item.data) for item in items] == values


@pytest.mark.parametrize(("before", "between", "after"), [(b"", b"\n", b""), (b"[", b",", b"]")])
def test_oversized_record_is_rejected_without_buffering(before, between, after):
    data = before + b'{"id": 2, "content": "' + b"a" * (3 * MAX_BYTES) + b'"}' + between + VALID_LINE + after
    long, good = split_records(open_chunked(data, 1 << 17), NATIVE_DECODER)
    assert (long.decode(NATIVE_DECODER)[0].cause, good.data) == ("too-large", VALID_LINE)
    assert len(long.data) < 1.1 * MAX_BYTES


@pytest.mark.parametrize(("start", "text"), [('"', "a" * 99_999 + "\n"), ("", "é" * 70_000)], ids=["open", "wide"])
def test_csv_oversized_row_ends_reading(start, text):
    first, error = read_file(f"id,content\n1,a\n2,{start}{text * 60}")
    assert first == VALID_RECORD
    assert error.startswith("line 3: the row is longer than the limit")


@pytest.mark.parametrize(
    ("start", "item", "end"),
    [
        (b"", b'{"id": %d, "text": "%b"}\n', b""),
        (b"[", b'{"id": %d, "text": "%b"},', b"]"),
        (b"id,text\n", b"%d,%b\n", b""),
    ],
)
def test_input_file_large_file_uses_constant_memory(tmp_path, start, item, end):
    path = tmp_path / "large"
    path.write_bytes(gzip.compress(start + b"".join(item % (index, b"a" * 5000) for index in range(2000)) + end, 1))
    ids = []
    tracemalloc.start()
    with open_input(path) as file:
        file.read_batches(
            NATIVE_DECODER, lambda items: ids.extend(result.decode(NATIVE_DECODER)[0].id for result in items)
        )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ids == list(map(str, range(2000)))
    assert peak < 3_000_000


@pytest.mark.parametrize(
    "sent", [VALID_LINE + b'\n{"id": 2, ', b"[" + VALID_LINE + b', {"id', b'id,content\n1,a\n2,"b\n']
)
def test_input_file_idle_pipe_flushes_partial_batch(sent):
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, sent)
    batches = []
    with open_input(Path(f"/dev/fd/{read_descriptor}")) as file:
        file.read_batches(
            NATIVE_DECODER, batches.append, on_idle=lambda: batches.append("idle") or os.close(write_descriptor)
        )
    os.close(read_descriptor)
    assert [item.decode(NATIVE_DECODER)[0].record for item in batches[0]] == [VALID_RECORD]
    assert batches[1] == "idle"


COMPRESSORS = {
    "gzip": gzip.compress,
    "zstd": lambda data: zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: True}),
    "bzip2": bz2.compress,
    "xz": lzma.compress,
}


@pytest.mark.parametrize("name", COMPRESSORS)
def test_compressed_file_or_pipe_is_decompressed(tmp_path, name):
    data = COMPRESSORS[name](LINES.encode())
    assert read_file(data, 3) == EXPECTED
    (tmp_path / "input").write_bytes(data)
    with open_input(tmp_path / "input") as file:
        records = split_records(io.BufferedReader(file), NATIVE_DECODER)
        assert [json.loads(record.data) for record in records] == EXPECTED


@pytest.mark.parametrize("name", COMPRESSORS)
@pytest.mark.parametrize("source", ["file", "pipe"])
def test_corrupt_compressed_input_yields_no_record(tmp_path, name, source):
    data = COMPRESSORS[name](make_random_table(9000))
    for offset in random.Random(1).sample(range(20, len(data) - 20), 5):
        (tmp_path / "input").write_bytes(corrupt := flip_bit(data, offset * 8))
        with open_input(tmp_path / "input") as file, pytest.raises(InputFileError, match=name):
            reader = io.BufferedReader(file) if source == "file" else open_chunked(corrupt, 4096)
            next(split_records(reader, NATIVE_DECODER))


def test_corrupt_gzip_is_not_mistaken_for_truncated():
    data = gzip.compress(table := make_random_table(20))
    expected = read_file(table)
    zero_filled = [data[:size].ljust(len(data), b"\0") for size in range(20, len(data) - 8)]
    for corrupt in [*(flip_bit(data, index) for index in range(80, len(data) * 8)), *zero_filled]:
        with suppress(InputFileError):
            assert read_file(corrupt) == expected


@pytest.mark.parametrize("name", COMPRESSORS)
def test_truncated_compressed_input_yields_complete_records_and_error(name):
    data = COMPRESSORS[name](table := make_random_table(45_000))  # More than one bzip2 block.
    *records, last = split_records(open_chunked(data[:-1000], 1 << 20), NATIVE_DECODER)
    assert len(records) > 30_000
    assert [",".join(record.data.values()) for record in records] == table.decode().split()[1 : len(records) + 1]
    assert isinstance(last.data, TruncatedInputError)
    assert last.line == len(records) + 2


@pytest.mark.parametrize(
    ("content", "is_truncated"),
    [
        (b"[" + VALID_LINE + b",", True),
        (b'id,content\n1,"open\n2,b\n', True),
        (b'id,content\n1,"Best" says he', False),
        (b"id,content\n1,a, b", False),
        (b'{"id": 1, "cont', False),
    ],
)
def test_error_is_marked_truncated_only_if_records_may_be_missing(content, is_truncated):
    *_, last = split_records(open_chunked(content, 1 << 20), NATIVE_DECODER)
    [error] = last.decode(NATIVE_DECODER)
    assert (error.cause[:8], isinstance(error, TruncatedInputError)) == ("invalid-", is_truncated)


def encode_file(content, day_first=None, **settings):
    decoder = MentionDecoder(EnrichmentSettings(**settings))
    [record] = split_records(open_chunked(content.encode(), 1 << 20), decoder)
    return encode_input_value(record, record.decode(decoder)[0], decoder, day_first)


@pytest.mark.parametrize("date", ["01/05/2026", "01-05-2026", "1/5/26"])
@pytest.mark.parametrize(
    ("template", "settings"),
    [
        ('{"id": 1, "content": "a", "created_at": "%s"}', {}),
        ('[{"id": 1, "content": "a", "day": "%s"}]', {"fields": "created_at=day"}),
        ("id,content,created_at\n1,a,%s", {}),
    ],
)
def test_encode_input_value_ambiguous_date_requires_field_order(template, settings, date):
    with pytest.raises(InputFileError, match="--day-first"):
        encode_file(template % date, **settings)
    dates = [json.loads(encode_file(template % date, order, **settings))["created_at"] for order in (True, False)]
    assert dates == ["2026-05-01T00:00:00Z", "2026-01-05T00:00:00Z"]


def test_encode_input_value_author_supplied_date_does_not_raise():
    post = {"uri": "at://did:plc:a/app.bsky.feed.post/1", "record": {"text": "a", "createdAt": "01/05/2026"}}
    assert json.loads(encode_file(json.dumps(post), format="bluesky"))["created_at"] == "01/05/2026"


def test_encode_input_value_reuses_post_bytes_and_strips_deletion():
    assert encode_file(VALID_LINE.decode()) == VALID_LINE
    assert encode_file('{"id": 1, "content": "secret", "deleted": 1}') == b'{"id":"1","deleted":true}'
