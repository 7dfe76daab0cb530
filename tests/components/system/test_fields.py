"""What a setting's field says of it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from components.system.fields import Kind, fields_of_kind

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Base:
    caption: Annotated[str, Kind.TEXT] = ""


@dataclass(frozen=True)
class Option(Base):
    mask: Annotated[str | None, Kind.FILE] = None
    weights: "Tensor | None" = None


def test_a_type_that_only_a_type_checker_knows_costs_the_other_fields_nothing():
    assert fields_of_kind(Option, Kind.FILE) == ["mask"]
    assert fields_of_kind(Option, Kind.TEXT) == ["caption"]
