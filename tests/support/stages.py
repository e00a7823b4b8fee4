"""Custom stages that tests load by name or pickle."""

import os

from mentionflow import Doc, Stage


class VerbStage(Stage):
    name = "verbs"
    requires = ("pos",)
    assigns = ("verbs",)

    def process(self, doc: Doc) -> None:
        if "POISON" in doc.text:
            raise ValueError("poison")
        if verbs := [token.text for token in doc.tokens if token.pos == "VERB"]:
            doc.annotations["verbs"] = verbs


class ProcessIdStage(Stage):
    name = "process_id"
    run_in_thread = True

    def process_batch(self, docs: list[Doc]) -> None:
        for doc in docs:
            doc.annotations["process_id"] = {1} if "UNSERIALIZABLE" in doc.text else os.getpid()


class BrokenEntityStage(Stage):
    name = "broken"

    def process(self, doc: Doc) -> None:
        doc.annotations["labels"] = [entity.label for entity in doc.entities]
