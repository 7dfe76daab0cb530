"""This module has Hydra build a pipeline's stages, checks their wiring, and runs them in order."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import attrgetter
from types import NoneType, SimpleNamespace, UnionType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Union, get_args, get_origin

from components.backends.hardware import Device
from components.request.resolve import Request
from components.system.errors import RequestError
from components.system.fields import annotations_of
from components.weights.formats.parts import PartName
from pipelines.config.instantiation import import_target, instantiate, typed
from pipelines.config.overrides import Tree
from pipelines.devices.ranks import Ranks
from pipelines.planning.footprint import Footprint

if TYPE_CHECKING:
    from pipelines.planning.plan import Download, Plan


INPUTS = ("settings", "plan", "engine", "log")  # what a stage can read beside the results of other stages


class Stage:
    """A stage is a step of the pipeline. Hydra builds it, and the graph calls it with what it reads.

    A subclass defines `__call__`, and overrides what planning must know of it. A plain function is a stage too, with
    these defaults.
    """

    once: ClassVar[bool] = False  # Its time is no part of a request's, since a warm process finds its work done.
    on_every_rank: ClassVar[bool] = False  # Otherwise the first rank runs it, and hands its result to the others.
    needs_transformer: ClassVar[bool] = False
    writes: ClassVar[bool] = False  # It writes into the run's folder.
    finishes_earlier_run: ClassVar[bool] = False  # It reads that run's folder, and takes over its record.
    shown: ClassVar[bool] = True  # Its name appears in the progress as soon as it starts.

    def parts(self, request: Request) -> Sequence[PartName]:
        """Returns the model's networks that it reads, other than the transformer."""
        return ()

    def other_downloads(self, plan: Plan) -> Sequence[Download]:
        """Returns what it must still fetch that is not the model's."""
        return ()

    def memory(self, plan: Plan) -> Footprint:
        return Footprint()

    def check(self, plan: Plan) -> Sequence[str]:
        """Refuses a job that it cannot do, and returns its warnings about any other."""
        return ()

    def check_device(self, device: Device) -> None:
        """Refuses a device that it cannot run on."""


@dataclass(frozen=True)
class Node:
    """A node is a stage in its place in the graph."""

    name: str
    call: Callable[..., object]
    reads: Mapping[str, str]  # for each argument, the stage or input that supplies it, or a part of one
    after: Sequence[str] = ()

    @property
    def stage(self) -> Stage:
        return self.call if isinstance(self.call, Stage) else Stage()

    @property
    def sources(self) -> set[str]:
        return {source.partition(".")[0] for source in self.reads.values()}


@dataclass(frozen=True)
class _Wires:
    reads: dict[str, str | None] | None = field(default_factory=dict)
    after: list[str] | None = field(default_factory=list)


def build_node(name: str, config: Tree) -> Node:
    """Builds one entry of `pipeline.stages`. Its keys other than the wires are the arguments of its `_target_`."""
    key, wire_keys = f"pipeline.stages.{name}", ("reads", "after")
    wires = typed(_Wires, {wire: config[wire] for wire in wire_keys if wire in config}, key)
    target = import_target(config.get("_target_"))
    makes_a_stage = isinstance(target, type) and "__call__" in dir(target)
    arguments = {argument: value for argument, value in config.items() if argument not in wire_keys}
    # A function is the stage itself, so Hydra only binds its arguments now.
    call = instantiate({"_partial_": not makes_a_stage} | arguments, key)
    if not callable(call):
        raise RequestError(f"The _target_ of the stage {name} gives {type(call).__name__}, which cannot be called.")
    reads = {argument: source for argument, source in (wires.reads or {}).items() if source is not None}
    if isinstance(call, partial) and (twice := reads.keys() & arguments.keys()):
        raise RequestError(f"The stage {name} is wired wrongly: {twice.pop()} has a value and is also under reads.")
    return Node(name, call, reads, wires.after or ())


class Graph:
    """Holds a pipeline's stages in the order in which they run."""

    def __init__(self, nodes: Sequence[Node], input_types: Mapping[str, object]) -> None:
        """Checks the wiring, and orders the nodes: each after those that it depends on, and otherwise as given."""
        if clash := input_types.keys() & {node.name for node in nodes}:
            raise RequestError(f"A stage cannot be called {clash.pop()}: that is one of the job's inputs.")
        types = {**input_types, **{node.name: _annotations(node.call).get("return") for node in nodes}}
        for node in nodes:
            _check_wiring(node, types)
        self.nodes: list[Node] = []
        waiting, ready = list(nodes), set(input_types)
        while waiting:
            following = next((node for node in waiting if ready >= {*node.sources, *node.after}), None)
            if following is None:
                raise RequestError(f"These stages wait for each other: {', '.join(node.name for node in waiting)}.")
            waiting.remove(following)
            ready.add(following.name)
            self.nodes.append(following)
        self.stages = [node.stage for node in self.nodes]

    @property
    def writes(self) -> bool:
        return any(stage.writes for stage in self.stages)

    @property
    def needs_transformer(self) -> bool:
        return any(stage.needs_transformer for stage in self.stages)

    def read_from(self, index: int) -> set[str]:
        """Returns the values that the node at `index`, or a later one, reads."""
        return {source for node in self.nodes[index:] for source in node.sources}

    def run(
        self, inputs: Mapping[str, object], watch: Callable[[Node], AbstractContextManager[None]], ranks: Ranks
    ) -> None:
        """Runs this rank's part of the graph. A result is dropped as soon as no later stage reads it."""
        shared = [node for node in self.nodes if node.stage.on_every_rank]
        awaited_by_all = {source for node in shared for source in (*node.sources, *node.after)}
        values = dict(inputs)
        for index, node in enumerate(self.nodes):
            values[node.name] = None
            if ranks.is_first or node.stage.on_every_rank:
                with watch(node):
                    values[node.name] = node.call(**_arguments(node, values))
            if node.name in awaited_by_all and not node.stage.on_every_rank:
                values[node.name] = ranks.hand_on(values[node.name])
            still_read = self.read_from(index + 1)
            values = {name: value for name, value in values.items() if name in still_read}


def _arguments(node: Node, values: Mapping[str, object]) -> dict[str, object]:
    return {argument: attrgetter(source)(SimpleNamespace(**values)) for argument, source in node.reads.items()}


def _annotations(call: Any) -> Mapping[str, object]:
    function = call.func if isinstance(call, partial) else call
    return annotations_of(function if inspect.isroutine(function) else type(function).__call__)


def _check_wiring(node: Node, types: Mapping[str, object]) -> None:
    for source in (*node.sources, *node.after):
        if source not in types:
            verb = "reads" if source in node.sources else "comes after"
            raise RequestError(f"The stage {node.name} {verb} {source!r}. It can read: {', '.join(types)}.")
    try:
        inspect.signature(node.call).bind(**node.reads)
    except (TypeError, ValueError) as error:
        raise RequestError(
            f"The stage {node.name} is wired wrongly: {error}. Each parameter needs a wire under reads, and each "
            "wire a parameter. To take a wire away, set it to null."
        ) from error
    for argument, source in node.reads.items():
        root, *parts = source.split(".")
        try:
            given, wanted = type_of_part(types[root], parts), _annotations(node.call).get(argument)
        except AttributeError as error:
            raise RequestError(f"The stage {node.name} is wired wrongly: {error}.") from error
        if not fits(given, wanted):
            raise RequestError(
                f"The stage {node.name} is wired wrongly: {argument} must be {name_of(wanted)}, and {source} is "
                f"{name_of(given)}."
            )


def type_of_part(whole: object, parts: Sequence[str]) -> object:
    """Returns the type of a dotted part, or None if it is not declared. A dataclass must have it."""
    if not parts or not isinstance(whole, type):
        return None if parts else whole
    member = inspect.getattr_static(whole, parts[0], None)
    getter = (
        member.fget if isinstance(member, property) else member.func if isinstance(member, cached_property) else None
    )
    if getter is not None:
        return type_of_part(annotations_of(getter).get("return"), parts[1:])
    declared = annotations_of(whole)
    if parts[0] not in declared and member is None and hasattr(whole, "__dataclass_fields__"):
        raise AttributeError(f"{whole.__name__} has no part {parts[0]!r}")
    return type_of_part(declared.get(parts[0]), parts[1:])


def fits(given: object, wanted: object) -> bool:
    """Says whether a value of one type can be passed as another. None stands for an unknown type, which always fits."""
    if given in (None, Any) or wanted in (None, Any) or given == wanted:
        return True
    if get_origin(given) in (Union, UnionType):
        return all(fits(member, wanted) for member in get_args(given))
    if get_origin(wanted) in (Union, UnionType):
        return any(fits(given, member) for member in get_args(wanted))
    if get_origin(given) is Literal:
        allowed = get_args(wanted) if get_origin(wanted) is Literal else ()
        return all(value in allowed or (not allowed and fits(type(value), wanted)) for value in get_args(given))
    inner, outer = get_origin(given) or given, get_origin(wanted) or wanted
    if not isinstance(inner, type) or not isinstance(outer, type) or getattr(outer, "_is_protocol", False):
        return True  # a type variable, an alias or a protocol says too little to refuse anything
    if not issubclass(inner, outer):
        return (inner, outer) == (int, float)
    items, wanted_items = ([a for a in get_args(kind) if a is not ...] for kind in (given, wanted))
    return len(items) != len(wanted_items) or all(map(fits, items, wanted_items))


def name_of(kind: object) -> str:
    text = "None" if kind is NoneType else kind.__name__ if isinstance(kind, type) else str(kind)
    return re.sub(r"\b(\w+\.)+(?=\w)", "", text)
