"""The baseline: py3langid, followed by the tagger and the NER of spaCy's small English model.

`python -m benchmarks.peer` runs it between the worker's topics.
"""

import en_core_web_sm
import orjson
from confluent_kafka import Consumer, Producer
from py3langid.langid import MODEL_FILE, LanguageIdentifier
from spacy.tokens import Doc

from mentionflow.mention import Record
from mentionflow.settings import Settings

# spaCy's fastest batch size: about 128 tweets, or 10 reviews.
BATCH_CHARACTERS = 13_000


class Peer:
    """An equivalent of `Enricher` without validation, fingerprints, token kinds or entity confidences."""

    def __init__(self) -> None:
        self._identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
        # The attribute ruler is required: it maps the tagger's tags to Universal POS.
        self._nlp = en_core_web_sm.load(exclude=["parser", "senter", "lemmatizer"])

    def enrich(self, mentions: list[Record]) -> list[Record]:
        """Return each mention with an `enrichment` in mentionflow's format."""
        records = [{**mention, "enrichment": self._identify_language(mention["content"])} for mention in mentions]
        accepted = [
            (record["content"], record["enrichment"])
            for record in records
            if record["enrichment"]["status"] == "enriched"
        ]
        batch_size = 1 + len(accepted) * BATCH_CHARACTERS // (1 + sum(len(text) for text, _ in accepted))
        for doc, enrichment in self._nlp.pipe(accepted, as_tuples=True, batch_size=batch_size):
            enrichment.update(_serialize_doc(doc))
        return records

    def _identify_language(self, text: str) -> Record:
        code, confidence = self._identifier.classify(text)
        return {
            "status": "filtered" if code != "en" and confidence > 0.9 else "enriched",
            "language": {"code": code, "confidence": float(confidence)},
            "normalized": {},
            "entities": [],
            "tokens": [],
        }


def _serialize_doc(doc: Doc) -> Record:
    return {
        "normalized": {"content": "".join(token.norm_ + token.whitespace_ for token in doc)},
        "entities": [
            {"field": "content", "start": span.start_char, "end": span.end_char, "text": span.text, "type": span.label_}
            for span in doc.ents
        ],
        "tokens": [
            {
                "field": "content",
                "start": token.idx,
                "end": token.idx + len(token),
                "text": token.text,
                "norm": token.norm_,
                "pos": token.pos_,
            }
            for token in doc
        ],
    }


def run_consumer_loop() -> None:
    """Run the peer in a plain confluent-kafka loop, with at-least-once delivery and no retractions."""
    settings, peer = Settings(), Peer()
    client_config = {"bootstrap.servers": settings.bootstrap_servers}
    group_config = {"group.id": settings.consumer_group, "auto.offset.reset": "earliest", "enable.auto.commit": False}
    consumer = Consumer(client_config | group_config)
    producer = Producer(client_config | {"enable.idempotence": True, "partitioner": "murmur2"})
    topics = {"enriched": settings.output_topic, "filtered": settings.filtered_topic}
    consumer.subscribe([settings.input_topic], on_assign=lambda *_: print("Joined the group", flush=True))
    while True:
        if messages := consumer.consume(500, timeout=0.05):
            records = peer.enrich([orjson.loads(message.value()) for message in messages])
            for message, record in zip(messages, records, strict=True):
                topic = topics[record["enrichment"]["status"]]
                producer.produce(topic, orjson.dumps(record), record["id"], timestamp=message.timestamp()[1])
            producer.flush()
            consumer.commit()


if __name__ == "__main__":
    run_consumer_loop()
