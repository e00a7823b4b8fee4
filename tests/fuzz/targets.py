"""The fuzz targets. Each takes arbitrary bytes, and raises only if an invariant is violated."""

import contextlib
import gzip
import io
import json
import tempfile
from itertools import product
from pathlib import Path

from mentionflow.errors import InvalidMention, MentionflowError
from mentionflow.io.decoder import MentionDecoder
from mentionflow.io.files import CODECS_BY_SUFFIX, split_records
from mentionflow.linking.loading import read_catalog, read_corrections
from mentionflow.mention import Mention, create_mention, dump_json, parse_mention
from mentionflow.settings import EnrichmentSettings
from mentionflow.text.tokenizer import ENGLISH_TOKENIZER
from mentionflow.text.vocabulary import Vocabulary
from mentionflow.training.corpus.readers import read_corpus

CASES = Path(__file__).parents[1] / "cases"

_NATIVE_DECODER = MentionDecoder(EnrichmentSettings(format="mentionflow", fields=None))
_CONVERTING_DECODERS = [
    MentionDecoder(EnrichmentSettings(format=name, fields=None))
    for name in ("twitter", "mastodon", "bluesky", "reddit")
]
_CONVERTING_DECODERS.append(
    MentionDecoder(
        EnrichmentSettings(format="mentionflow", fields="id=data.id,content=data.body,author=statuses[0].text")
    )
)
_FILE_DECODERS = [
    _NATIVE_DECODER,
    *(MentionDecoder(EnrichmentSettings(format="mentionflow", fields=paths)) for paths in ("id=1,text=2", "id=@hash")),
]
_FILE_DECODERS.append(_CONVERTING_DECODERS[1])
_CORPUS_FORMATS = ("conll", "conll-io", "conllu", "conllu-surface", "jsonl", "inline", "text")


def open_chunked(data, size):
    """Return a file that yields `data` in reads of at most `size` bytes, as a pipe does."""

    class Pipe(io.RawIOBase):
        rest = io.BytesIO(data)

        def readable(self):
            return True

        def readinto(self, buffer):
            return self.rest.readinto(memoryview(buffer)[:size])

    return io.BufferedReader(Pipe())


def fuzz_tokenizer(data):
    text = data.decode(errors="ignore")
    spans = ENGLISH_TOKENIZER.tokenize(text)
    position = 0
    for start, end, clean, _ in spans:
        assert position <= start < end <= len(text), "tokens overlap or are empty"
        assert clean, "a token has no clean form"
        assert not any(map(str.isspace, text[start:end])), "a token holds a space"
        position = end
    for chunk in text.split():
        assert ENGLISH_TOKENIZER.tokenize_chunk(chunk) == ENGLISH_TOKENIZER.tokenize_chunk_slow_path(chunk), (
            "the fast path gives different tokens"
        )
    tokens = Vocabulary().tokenize([text])
    assert list(zip(tokens.starts, tokens.ends, strict=True)) == [span[:2] for span in spans]


def fuzz_mention(data):
    try:
        mention = parse_mention(data)
    except InvalidMention:
        return
    assert mention == create_mention(json.loads(data.decode("utf-8-sig"))), "orjson and the standard library differ"
    assert parse_mention(dump_json(mention.record)) == mention


def fuzz_platforms(data):
    for decoder in _CONVERTING_DECODERS:
        results = decoder.decode_json(data)
        assert results, "a record has no result"
        assert sum(isinstance(result, InvalidMention) for result in results) <= 1
        for mention in (result for result in results if isinstance(result, Mention)):
            sent = dump_json(mention.record)
            if sent.count(b"[") + sent.count(b"{") < 100:  # `raw` adds a level.
                assert _NATIVE_DECODER.decode_json(sent) == decoder.decode_json(sent) == [mention], (
                    "sending changes the mention"
                )


def fuzz_messages(data):
    for decoder in (_NATIVE_DECODER, *_CONVERTING_DECODERS):
        [result] = decoder.decode_message(data, None)
        assert isinstance(result, InvalidMention) or (result.deleted and result.id), "a tombstone deletes nothing"
        assert decoder.decode_message(b"key", data), "a record has no result"


def fuzz_files(data):
    decoder = _FILE_DECODERS[len(data) % len(_FILE_DECODERS)]
    whole = _read_file(data, len(data) + 1, decoder)
    if not any(codec.signature.match(data) for codec in CODECS_BY_SUFFIX.values()):
        assert _read_file(gzip.compress(data, 1), len(data) + 99, decoder) == whole, "compression changes the result"
    chunked = _read_file(data, 3, decoder)
    # Where a file's start is bad, what has arrived decides how it is reported.
    if all(isinstance(result, bytes) for result in whole):
        assert chunked == whole, "a pipe gives another result"


def _read_file(data, chunk_size, decoder):
    try:
        results = [
            result for item in split_records(open_chunked(data, chunk_size), decoder) for result in item.decode(decoder)
        ]
    except MentionflowError:
        return ["rejected"]
    return [
        dump_json(result.record) if isinstance(result, Mention) else getattr(result, "cause", result)
        for result in results
    ]


def fuzz_catalog(data):
    with _write_temporary_file(data) as path:
        _read_linking_files(path)


def _read_linking_files(path):
    with contextlib.suppress(MentionflowError):
        for entry in read_catalog(path):
            assert all((entry.id, entry.name, entry.type))
            dump_json(entry.to_record())
    with contextlib.suppress(MentionflowError):
        read_corrections(path)


def fuzz_corpora(data):
    with _write_temporary_file(data) as path:
        for file_format, task in product(_CORPUS_FORMATS, ("ner", "pos")):
            with contextlib.suppress(MentionflowError):
                for document in read_corpus(path, task, file_format):
                    assert all(0 <= span.start < span.end <= len(document.text) for span in document.spans)


@contextlib.contextmanager
def _write_temporary_file(data):
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(data)
        yield Path(file.name)


TARGETS = {
    target.__name__.removeprefix("fuzz_"): target
    for target in (fuzz_tokenizer, fuzz_mention, fuzz_platforms, fuzz_messages, fuzz_files, fuzz_catalog, fuzz_corpora)
}


def get_seeds(name):
    """Return valid inputs for the target's initial corpus."""
    records = [
        dump_json(json.loads(line)["record"]) for line in (CASES / "platform-events.jsonl").read_bytes().splitlines()
    ]
    post = '{"id": 18446744073709551616, "title": "\\ud83d", "text": "é", "n": [1.5e3, -0, null], "deleted": false}'
    texts = {
        "tokenizer": [
            "RT @ada: don't pay $9,000 &amp; 5kg at 10:30pm :) #Go https://example.org/a_(b) a@example.org",
            "𝗯𝗼𝗹𝗱 e\u0301 a\u200db",
            "👨\u200d👩\u200d👧 🇳🇱 1\ufe0f\u20e3 &#55357;&#56845; &#x27;s U.S. gonna ﬁ 24yo 3-1 it’s",
        ],
        "mention": [post],
        "messages": [
            '"q1"',
            "Struct{id=q1}",
            '\0\0\0\0\1{"id": 7, "content": "a"}',
            '{"schema": null, "payload": {"op": "d", "before": {"id": 7}, "after": null}}',
        ],
        "files": [
            f"{post}\r\n{post}\n",
            f"[{post},\n{post}]",
            '{\n "id": 1, "text": "\\"]"\n}\n',
            'sep=;\r\nID; Text;deleted\r\n1;"a ""b""\nc";no\r\n',
            "id,content\n7.0,a\n",
            'event: update\ndata: {"id": 1}\n\n',
        ],
        "catalog": [
            (CASES / "catalog.csv").read_text("utf-8"),
            '{"id": 1, "name": "Acme", "type": "x", "aliases": ["@acme"], "context": "a|b", "attributes": {"a": 1}}',
            '{"id": 1, "content": "my acme", "entities": [{"start": 3, "end": 7, "type": "company", "id": "a"}]}',
        ],
        "corpora": [
            "# id = 1\nluv\tO\nmy\tO\nLand\tB-company\nRover\tI-company\n\n@USER\tS-person\n",
            "# text = del x\n1-2\tdel\t_\t_\t_\t_\t_\t_\t_\t_\n1\tde\t_\tADP\t_\t_\t_\t_\t_\tNER=O\n"
            "2\tel\t_\tDET\t_\t_\t_\t_\t_\tNER=B-x\n3\tx\t_\tX\t_\t_\t_\t_\t_\tSpaceAfter=No\n",
            '{"content": "my acme", "entities": [{"start": 3, "end": 7, "type": "x"}, [0, 2, "y"]]}\n',
            'luv my [nissan](company)\n1\t"a ""b"" \\u2019 c"\n',
        ],
    }
    return records if name == "platforms" else [text.encode() for text in texts[name]]
