"""POS tagsets for evaluation, including that of Tian (2019). Served models always use UPOS."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Literal

from mentionflow.errors import InputFileError
from mentionflow.training.corpus.document import CorpusLabelMap, Document, map_label

# "own" is the corpus's tagset, unmapped.
Tagset = Literal["universal", "tian", "own"]

# Tian's 17 tags, each with the Penn Treebank and UPOS tags that map to it.
_TIAN_SOURCE_TAGS = {
    "NN": "NN NNS NOUN",
    "NP": "NNP NNPS PROPN",
    "VB": "MD VB VBD VBG VBN VBP VBZ VPP VERB AUX",
    "ADJ": "JJ JJR JJS AFX",
    "ADV": "RB RBR RBS WRB",
    "DET": "DT PDT WDT EX TD",
    "PRON": "PRP PRP$ WP WP$",
    "CC": "CCONJ",
    "PREPCS": "IN ADP SCONJ",
    "PRT": "POS TO RP PART",
    "X": "UH INTJ SYM FW # $ GW XX",
    "NUM": "CD",
    "PUNCT": "\" '' `` ( ) -LRB- -RRB- . , : LS HYPH NFP NONE O",
    "RT": "",
    "HT": "",
    "URL": "ADD",
    "USR": "",
}
TIAN_TAG_MAP = {source: tag for tag, sources in _TIAN_SOURCE_TAGS.items() for source in (tag, *sources.split())}


def validate_tagset(documents: Iterable[Document], tag_map: CorpusLabelMap, tags: Collection[str]) -> None:
    """Check that the corpus's POS tags, after applying `tag_map`, belong to `tags`. A minority may be unknown.

    Raises:
        InputFileError: More than half of the tokens have an unknown tag, so the corpus uses another tagset.
    """
    counts = Counter(span.label for document in documents for span in document.spans)
    unknown = [tag for tag, _ in counts.most_common() if not any(new in tags for new in map_label(tag, tag_map))]
    if sum(counts[tag] for tag in unknown) > counts.total() / 2:
        raise InputFileError(
            f"Most POS tags in the corpus are not in the tagset, such as {unknown[0]!r}. "
            "Map them with the dataset's `labels` in a recipe, or evaluate with --tagset."
        )
