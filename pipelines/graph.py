"""The executor: checks a pipeline's wiring, orders its stages, and drops each value once nothing reads it."""

import inspect
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from components.errors import RequestError

Observer = Callable[[str], AbstractContextManager[None]]  # entered for the length of the named stage


@dataclass(frozen=True)
class Stage:
    name: str
    function: Callable[..., Any]
    reads: dict[str, str]  # argument -> the stage or input that supplies it
    constants: dict[str, Any]


class Graph:
    def __init__(self, stages: Sequence[Stage], inputs: Collection[str]) -> None:
        known = [*inputs, *(stage.name for stage in stages)]
        for stage in stages:
            _check_wiring(stage, known)
        self.stages: list[Stage] = []
        waiting, ready = list(stages), set(inputs)
        while waiting:
            stage = next((stage for stage in waiting if ready >= set(stage.reads.values())), waiting[0])
            if not ready >= set(stage.reads.values()):
                raise RequestError(f"These stages wait for each other: {', '.join(s.name for s in waiting)}.")
            waiting.remove(stage)
            ready.add(stage.name)
            self.stages.append(stage)

    def run(self, inputs: dict[str, Any], observer: Observer) -> None:
        values = dict(inputs)
        for index, stage in enumerate(self.stages):
            with observer(stage.name):
                values[stage.name] = stage.function(
                    **{argument: values[source] for argument, source in stage.reads.items()}, **stage.constants
                )
            still_read = {source for later in self.stages[index + 1 :] for source in later.reads.values()}
            values = {name: value for name, value in values.items() if name in still_read}


def _check_wiring(stage: Stage, known: list[str]) -> None:
    if known.count(stage.name) > 1:
        raise RequestError(f"A stage cannot be called {stage.name}: that is one of the job's inputs.")
    for source in stage.reads.values():
        if source not in known:
            raise RequestError(f"The stage {stage.name} reads {source!r}. It can read: {', '.join(known)}.")
    try:
        inspect.signature(stage.function).bind(**stage.reads, **stage.constants)
    except TypeError as error:
        raise RequestError(f"The stage {stage.name} is wired wrongly: {error}.") from error
