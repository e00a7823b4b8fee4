from rich.console import Console

from mentionflow.cli.display import render_record


def make_record(content, entities=(), status="enriched", normalized=None):
    enrichment = {
        "status": status,
        "language": {"code": "en", "confidence": 0.974},
        "repost": False,
        "normalized": {"content": normalized} if normalized else {},
        "entities": list(entities),
    }
    return {"id": "42", "content": content, "enrichment": enrichment}


def render_on_terminal(record):
    console = Console(force_terminal=True, color_system="standard", no_color=False, width=200)
    with console.capture() as capture:
        console.print(render_record(record))
    return capture.get()


def test_render_record_labels_and_colors_entities():
    nissan = {"field": "content", "start": 7, "end": 13, "text": "nissan", "type": "company"}
    record = make_record("luv my nissan!", [nissan], normalized="love my Nissan!")
    assert render_record(record).plain == "42  en 0.97\n  luv my [nissan COMPANY]!\n  = love my Nissan!"
    assert "\x1b[1;36m[nissan" in render_on_terminal(record)


def test_render_record_strips_markup_and_escape_sequences():
    output = render_on_terminal(make_record("[red]a[/] :smile: \x1b[2J\x9b\u202e\rb") | {"id": "\x1b[2J"})
    assert "[red]a[/] :smile:  [2J   b" in output
    assert "\x1b[2J" not in output


def test_render_record_marks_filtered_and_deleted():
    assert render_record(make_record("hallo", status="filtered")).plain == "42  en 0.97, filtered\n  hallo"
    assert render_record({"id": "42", "deleted": True}).plain == "42  deleted"
