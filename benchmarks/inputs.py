"""The benchmarks' inputs. Each list of mentions has distinct texts, in a fixed random order."""

import csv
import gzip
import random
import re
import string
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from mentionflow.linking.catalog import fold_text
from mentionflow.mention import Record, dump_json
from mentionflow.training.datasets import DatasetLoader
from mentionflow.training.recipe import read_recipe

CORPORA = (
    *("pool-everyday-tweets", "pool-sentiment140", "brand-tweets", "subjqa-reviews"),
    *("umass-global-english", "tweetlid", "umsab", "mitll-twitter-lid"),
    *("gazetteers-freebase", "gazetteers-wikidata", "name-suggestion-index", "us-car-models"),
)
FIXTURE_DIRECTORY = Path(__file__).parent / "data"
RECIPE_DIRECTORY = Path(__file__).parent.parent / "recipes"


def load_everyday_tweets(data_directory: Path) -> list[Record]:
    """Load about 32,600 English tweets on any subject: half from 2016-2021, and half from 2009.

    This is the input of the headline figure. Do not profile on it, so that it remains unseen.
    """
    recent = _read_lines(data_directory / "pool-everyday-tweets" / "en.txt.gz")
    older = _read_lines(data_directory / "pool-sentiment140" / "en.txt.gz")
    return build_mentions([*recent, *older[: len(recent)]], "twitter")


def load_brand_tweets(data_directory: Path) -> list[Record]:
    """Load about 17,600 tweets about brands. They repeat more words than everyday tweets do."""
    directory = data_directory / "brand-tweets"
    texts = [
        *read_complaints(data_directory),
        *_read_column(directory / "full-corpus.csv", "TweetText"),
        *_read_column(directory / "judge-1377884607_tweet_product_company.csv", "tweet_text"),
    ]
    return build_mentions(texts, "twitter")


def load_reviews(data_directory: Path) -> list[Record]:
    """Load about 1,600 reviews of electronics, with 250 words on average."""
    directory = data_directory / "subjqa-reviews" / "electronics" / "splits"
    texts = [text for split in ("train", "dev", "test") for text in _read_column(directory / f"{split}.csv", "review")]
    return build_mentions((text.removesuffix("ANSWERNOTFOUND").rstrip() for text in texts), "reviews")


def load_dutch_tweets(data_directory: Path) -> list[Record]:
    """Load the Dutch tweets of the MIT-LL language identification corpus."""
    lines = chain.from_iterable(map(_read_lines, sorted((data_directory / "mitll-twitter-lid").glob("*.tsv.gz"))))
    return build_mentions((line.removeprefix("nl\t") for line in lines if line.startswith("nl\t")), "twitter")


def load_spanish_tweets(data_directory: Path) -> list[Record]:
    """Load the Spanish tweets of TweetLID's test split."""
    return build_mentions(read_tweetlid(data_directory, "es"), "twitter")


def load_multilingual_tweets(data_directory: Path) -> list[Record]:
    """Load 1,700 tweets each in English, Dutch and Spanish, and about 870 each in French and German."""
    loaders = (load_everyday_tweets, load_dutch_tweets, load_spanish_tweets)
    texts = [mention["content"] for load in loaders for mention in load(data_directory)[:1700]]
    return build_mentions(
        [*texts, *read_umsab(data_directory, "french"), *read_umsab(data_directory, "german")], "twitter"
    )


def concatenate_posts(mentions: list[Record]) -> list[Record]:
    """Join the mentions' texts, and split the result into posts of 100,000 characters."""
    text = "\n\n".join(mention["content"] for mention in mentions)
    return build_mentions(re.findall("(?s).{100000}", text), "forum")


def randomize_words(mentions: list[Record]) -> list[Record]:
    """Replace each word of four or more letters with random letters, so that it misses every cache."""
    rng = random.Random(0)

    def generate_word(match: re.Match[str]) -> str:
        return "".join(rng.choices(string.ascii_lowercase, k=len(match[0])))

    return build_mentions(
        (re.sub(r"\b[a-zA-Z]{4,}\b", generate_word, mention["content"]) for mention in mentions), "twitter"
    )


def synthesize_tweets(mentions: list[Record], count: int) -> list[Record]:
    """Generate `count` tweets, each from the halves of two mentions. Every second one gets a unique handle and URL."""
    word_lists = [mention["content"].split() for mention in mentions]
    rng = random.Random(0)
    texts: dict[str, None] = {}
    while len(texts) < count:
        left, right = rng.sample(word_lists, 2)
        text = " ".join(left[: len(left) // 2] + right[len(right) // 2 :])
        texts[f"@user{len(texts)} {text} https://t.co/{len(texts):x}" if len(texts) % 2 else text] = None
    return build_mentions(texts, "twitter")


def read_complaints(data_directory: Path) -> list[str]:
    """Read English tweets to companies' support accounts."""
    return [row[1] for row in _read_rows(data_directory / "brand-tweets" / "complaints-data.csv")]


def read_umsab(data_directory: Path, language_name: str) -> list[str]:
    """Read one language's test split of UMSAB."""
    return _read_lines(data_directory / "umsab" / language_name / "test_text.txt")


def read_tweetlid(data_directory: Path, language_code: str) -> list[str]:
    """Read one language's tweets in TweetLID's test split, whose labels are in a separate file."""
    directory = data_directory / "tweetlid"
    labels = [line.split("\t") for line in _read_lines(directory / "tweetLID-test_ids-7july.tsv")]
    ids = {row[0] for row in labels if row[-1] == language_code}
    rows = [line.split("\t", 3) for line in _read_lines(directory / "test_complete.txt")]
    return [row[-1] for row in rows if row[0] in ids and row[-1].strip() != "Not Available"]


def read_umass_english(data_directory: Path) -> list[str]:
    """Read the odd rows of the UMass corpus, because thresholds were tuned on the even rows.

    As in its paper, ambiguous and automatically generated tweets are excluded.
    """
    with (data_directory / "umass-global-english" / "all_annotated.tsv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))[1::2]
    flags = ("Ambiguous due to Named Entities", "Automatically Generated Tweets")
    return [row["Tweet"] for row in rows if row["Definitely English"] == "1" and all(row[key] == "0" for key in flags)]


def write_catalog(data_directory: Path, path: Path, entry_count: int = 100_000) -> Path:
    """Write a catalog of real brand and product names, and return `path`.

    Some names are common words. Every tenth entry has a handle and context words.
    """
    loader = DatasetLoader(read_recipe(RECIPE_DIRECTORY / "en.toml"), data_directory)
    gazetteers = loader.load_gazetteers(["freebase", "wikidata", "shop-brands", "car-models"])
    types = {"brand": "company", "company": "company", "product": "product"}
    entries = {fold_text(name): (name, types[group]) for group in types for name in gazetteers.get(group, [])}
    keys = sorted(key for key, (name, _) in entries.items() if len(key) > 1 and name[0].isalnum())
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "name", "type", "aliases", "context"])
        for index, key in enumerate(random.Random(0).sample(keys, entry_count)):
            optional_fields = ["", ""] if index % 10 else [f"@brand{index}", "order|store|refund"]
            writer.writerow([index, *entries[key], *optional_fields])
    return path


def write_mentions(mentions: Iterable[Record], path: Path) -> Path:
    """Write the mentions as JSON Lines, and return `path`."""
    path.write_bytes(b"".join(dump_json(mention) + b"\n" for mention in mentions))
    return path


def sample_by_length(mentions: list[Record], stride: int) -> list[Record]:
    """Return one in `stride` mentions, stratified by length and in the original order."""
    indices = sorted(range(len(mentions)), key=lambda index: len(mentions[index]["content"]))
    return [mentions[index] for index in sorted(indices[min(stride, len(indices)) // 2 :: stride])]


def build_mentions(texts: Iterable[str], source: str) -> list[Record]:
    """Deduplicate and shuffle the texts, and return a mention for each."""
    distinct = [text for text in dict.fromkeys(texts) if text]
    random.Random(0).shuffle(distinct)
    return [{"id": f"{source}-{index}", "source": source, "content": text} for index, text in enumerate(distinct)]


def _read_column(path: Path, name: str) -> list[str]:
    header, *rows = _read_rows(path)
    column = header.index(name)
    return [row[column] for row in rows if row]


def _read_rows(path: Path) -> list[list[str]]:
    # One of the files contains invalid UTF-8.
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        return list(csv.reader(file))


def _read_lines(path: Path) -> list[str]:
    text = gzip.decompress(path.read_bytes()).decode() if path.suffix == ".gz" else path.read_text(encoding="utf-8")
    return text.rstrip("\n").split("\n")
