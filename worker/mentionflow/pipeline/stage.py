"""The stage classes, the loading of custom stages, and the validation of a list of stages."""

import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from inspect import isasyncgenfunction, iscoroutinefunction, isgeneratorfunction
from pathlib import Path

from mentionflow.batch import Batch
from mentionflow.doc import Doc
from mentionflow.errors import StageError

_NAME_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,63}")
# The worker uses these as agent names, as metric labels and in dead letters.
_RESERVED_NAMES = frozenset({"receive", "parse", "publish", "observe", "acknowledge"})


class BaseStage:
    """The declarations that built-in and custom stages have in common.

    Attributes:
        name: A unique name. It is the stage's Faust agent, its metric label and its name in dead letters.
        requires: What earlier stages must assign.
        assigns: What this stage provides to later stages.
        run_in_thread: Whether a batch may take seconds. The worker then runs the stage in a thread, on smaller batches.
    """

    name: str
    requires: Sequence[str] = ()
    assigns: Sequence[str] = ()
    run_in_thread: bool = False


class Stage(BaseStage):
    """Base class of custom stages. Set `name`, and override `process` or `process_batch`.

    A custom stage runs after the built-in stages, on each mention that is neither filtered nor a deletion. `requires`
    may list `language`, `tokens`, `pos`, `entities`, `normalized` and the annotation keys of earlier custom stages;
    `assigns` lists this stage's annotation keys.

    A pipeline never calls a stage from two threads at once. After an exception it calls the stage again, also on
    synthetic mentions, so side effects must be idempotent.
    """

    def process(self, doc: Doc) -> None:
        """Analyse one mention, and store the results in `doc.annotations`.

        Raises:
            InvalidMention: To reject the mention deliberately. That never counts as a systematic failure.
        """
        raise NotImplementedError

    def process_batch(self, docs: Sequence[Doc]) -> None:
        """Call `process` on each mention. Override this to call a model or a service once for a whole batch."""
        for doc in docs:
            self.process(doc)


class BuiltinStage(BaseStage, ABC):
    """Base class of the built-in stages, which read and write the batch's columns directly."""

    @abstractmethod
    def process_batch(self, batch: Batch) -> None:
        """Assign this stage's fields of `batch`."""


def load_stage(stage: Stage | str) -> Stage:
    """Return a custom stage, given an instance or a `module:Class` string.

    The class is instantiated without arguments. A module that is not installed is looked up in the working directory.

    Raises:
        StageError: The stage cannot be imported or instantiated, is not a `Stage`, or has no usable `process` method.
    """
    if isinstance(stage, str):
        stage = _instantiate_stage(stage)
    if isinstance(stage, type):
        raise StageError(f"stages takes instances, got the class {stage.__name__}: pass {stage.__name__}()")
    class_name = type(stage).__name__
    if not isinstance(stage, Stage):
        raise StageError(f"a stage must be an instance of mentionflow.Stage, got {class_name}")
    if type(stage).process is Stage.process and type(stage).process_batch is Stage.process_batch:
        raise StageError(f"{class_name} must override process(doc) or process_batch(docs)")
    for method in (stage.process, stage.process_batch):
        if iscoroutinefunction(method) or isgeneratorfunction(method) or isasyncgenfunction(method):
            raise StageError(f"{class_name}.{method.__name__} must be a plain method, without async or yield")
    return stage


def validate_stages(stages: Sequence[BaseStage]) -> None:
    """Check that names are valid and unique, and that each stage's `requires` is assigned by an earlier stage.

    Raises:
        StageError: A check fails.
    """
    used_names = set(_RESERVED_NAMES)
    providers: dict[str, BaseStage] = {}
    for stage in stages:
        class_name, name = type(stage).__name__, getattr(stage, "name", None)
        if not isinstance(name, str) or not _NAME_PATTERN.fullmatch(name):
            raise StageError(
                f"{class_name}.name must be 1-64 characters of [A-Za-z0-9_.-] that start with a letter, got {name!r}"
            )
        if name in used_names:
            raise StageError(f"{class_name}.name {name!r} is in use. Names in use: {', '.join(sorted(used_names))}")
        used_names.add(name)
        for attribute, keys in (("requires", stage.requires), ("assigns", stage.assigns)):
            if not isinstance(keys, (tuple, list, set, frozenset)) or not all(isinstance(key, str) for key in keys):
                raise StageError(f"{class_name}.{attribute} must be a tuple or list of strings, got {keys!r}")
        for key in stage.requires:
            if key not in providers:
                available = ", ".join(providers)
                raise StageError(
                    f"stage {name!r} requires {key!r}, which no earlier stage assigns. Available: {available}"
                )
        for key in stage.assigns:
            # A stage that requires a key may refine it. Annotations cannot overwrite the built-in results.
            if key not in stage.requires and isinstance(provider := providers.get(key), Stage):
                raise StageError(
                    f"stages {provider.name!r} and {name!r} both assign {key!r}: "
                    f"rename one key, or add it to {class_name}.requires to overwrite it"
                )
            providers[key] = stage


def _instantiate_stage(reference: str) -> Stage:
    module_name, _, class_name = reference.partition(":")
    prefix = f"cannot load stage {reference!r}"
    if not all(part.isidentifier() for part in (*module_name.split("."), class_name)):
        raise StageError(f"{prefix}: expected module:Class, such as my_stages:ProfanityStage")
    try:
        package = module_name.partition(".")[0]
        # The console script's sys.path lacks the working directory. Appended, it cannot shadow an installed module.
        if package not in sys.modules and not find_spec(package) and str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        module = import_module(module_name)
    except Exception as error:
        is_missing = isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}.")
        if is_missing:
            raise StageError(f"{prefix}: module {module_name!r} is neither installed nor in {Path.cwd()}") from None
        raise StageError(f"{prefix}: importing {module_name!r} raised {type(error).__name__}: {error}") from error
    classes = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Stage) and value is not Stage
    }
    if class_name not in classes:
        raise StageError(
            f"{prefix}: {getattr(module, '__file__', None) or module_name} has no subclass of mentionflow.Stage "
            f"named {class_name!r}. Available: {', '.join(classes) or 'none'}"
        )
    try:
        return classes[class_name]()
    except Exception as error:
        raise StageError(f"{prefix}: {class_name}() raised {type(error).__name__}: {error}") from error
