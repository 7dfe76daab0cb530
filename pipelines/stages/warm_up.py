"""This stage compiles and checks the kernels at the request's size, so that neither counts in its time."""

from dataclasses import dataclass
from typing import ClassVar

from components.h3.attention import AttentionPolicy
from components.request.film import Film
from pipelines.engine import Engine
from pipelines.graph import Stage
from pipelines.stages.denoise import window_layout
from pipelines.stages.encode_prompt import EncodedPrompt
from pipelines.stages.load import LoadedTransformer


@dataclass(frozen=True)
class WarmUp(Stage):
    once: ClassVar[bool] = True
    on_every_rank: ClassVar[bool] = True

    def __call__(
        self,
        film: Film,
        attention: AttentionPolicy,
        model: LoadedTransformer,
        prompts: list[EncodedPrompt],
        engine: Engine,
    ) -> None:
        layout = window_layout(film, film.windows[0], attention, prompts[0])
        engine.ranks.warm_up(model.transformer, layout, attention)
