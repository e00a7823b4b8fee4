from mentionflow.lang.resources import load_resource, load_resources


def test_load_resource_reads_language_or_multilingual_file():
    assert "n't" in load_resource("tokenizer", "en")["clitics"]
    assert "km" in load_resource("tokenizer")["units"]
    assert {"en", "xx"} <= set(load_resources("tokenizer"))


def test_load_resource_unknown_language_returns_empty_mapping():
    assert load_resource("tokenizer", "fi") == {}
