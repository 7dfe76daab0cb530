"""A run keeps some results in the cache, such as an encoded prompt or the state of a slow loop.

A run can always do without them, so no fault here stops one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from components.backends.protocol import Conditioning, Reporter, Weights
from components.cache.entry import CacheUnwritable, Note, cache_key, load_verified, save_with_checksums
from components.cache.store import Cache, Kind
from components.h3.sampling import Streams
from components.system.errors import DamagedError
from components.system.files import atomic, remove

# For each kind of entry: its one file, and what a warning calls it.
_KINDS: dict[Kind, tuple[str, str]] = {
    "prompts": ("prompt.safetensors", "The prompt's encoding"),
    "previews": ("colours.safetensors", "The preview's fit"),
    "windows": ("latents.safetensors", "A finished window"),
}

SLOW_STEP_SECONDS = 3.0  # beside such a step, saving costs under one per cent
_STATE_FILE = "state.safetensors"


@dataclass(frozen=True)
class Memo:
    """A memo is the place in the cache of one result, which is a few named tensors."""

    cache: Cache
    kind: Kind
    key: str
    log: Reporter

    def memoize(self, compute: Callable[[], Weights], describe: Callable[[Weights], str]) -> tuple[Weights, bool]:
        """Returns the stored result, or else computes and stores it. The flag says whether it was in the cache."""
        if stored := self.load():
            return stored, True
        tensors = compute()
        self.save(tensors, describe(tensors))
        return tensors, False

    def load(self) -> Weights | None:
        """Returns the stored result, or None if it is absent or damaged."""
        entry, (file_name, _) = self.cache.entry(self.kind, self.key), _KINDS[self.kind]
        if not entry.folder.exists():
            return None
        try:
            if entry.manifest() is None:
                raise DamagedError(f"The cache entry {entry.folder} is damaged")
            entry.use()
            return load_verified(entry.folder / file_name)
        except DamagedError as error:
            self.log.warn(f"{error}, and is made again.")
            entry.mark_damaged()
            return None

    def save(self, tensors: Weights, description: str) -> None:
        """Stores the result, with the description that a listing of the cache shows."""
        file_name, subject = _KINDS[self.kind]

        def build(folder: Path) -> Note:
            save_with_checksums(folder / file_name, tensors)
            return {"description": description}

        size = sum(tensor.nbytes for tensor in tensors.values())
        try:
            self.cache.publish(self.cache.entry(self.kind, self.key), size, build)
        except CacheUnwritable as error:
            self.log.warn(f"{subject} is not cached. {error}")


def window_key(conditioning: Conditioning, settings: Sequence[object]) -> str:
    """Returns a key for all that a window's latents depend on. `settings` holds what `conditioning` does not."""
    layout = conditioning.layout
    arrays = (conditioning.text.float().numpy(), layout.slots(), layout.positions(), *conditioning.given)
    digests = [xxhash.xxh3_128_hexdigest(np.ascontiguousarray(array).tobytes()) for array in arrays]
    return cache_key(arrays=digests, settings=repr((conditioning.attention, *settings)))


class LoopState(NamedTuple):
    """Holds all that the loop needs to go on after a step, in NumPy arrays."""

    done: int  # the number of finished steps
    rows: Streams
    history: Streams | None  # of a multistep sampler


class SavedSteps:
    """Saves and loads the state of one window's loop."""

    def __init__(self, cache: Cache, key: str, log: Reporter) -> None:
        self._entry, self._cache, self._log = cache.entry("steps", key), cache, log

    @staticmethod
    def pays_after(step_seconds: float) -> bool:
        """Says whether a step was slow enough for its state to be worth saving."""
        return step_seconds >= SLOW_STEP_SECONDS

    def load(self) -> LoopState | None:
        """Returns the state that an earlier run saved, if there is one and it is intact."""
        if not self._file.exists():
            return None
        try:
            arrays = {name: tensor.numpy() for name, tensor in load_verified(self._file).items()}
        except DamagedError as error:
            self._log.warn(f"{error}, so denoising starts again.")
            return None
        history = Streams(arrays["video_history"], arrays["audio_history"]) if "video_history" in arrays else None
        return LoopState(int(arrays["done"].item()), Streams(arrays["video"], arrays["audio"]), history)

    def save(self, state: LoopState) -> bool:
        """Replaces the saved state, and returns whether the cache could be written."""
        import torch

        arrays = {"done": np.array([state.done]), "video": state.rows.video, "audio": state.rows.audio}
        if state.history is not None:
            arrays |= {"video_history": state.history.video, "audio_history": state.history.audio}
        size = sum(array.nbytes for array in arrays.values())
        try:
            self._cache.publish(self._entry, 2 * size, lambda folder: {"description": "an unfinished run"})
            with self._entry.locked(), atomic(self._file, CacheUnwritable) as partial:
                save_with_checksums(partial, {name: torch.from_numpy(array) for name, array in arrays.items()})
        except CacheUnwritable as error:
            self._log.warn(f"The steps are not saved, so a run that is stopped will start again. {error}")
            return False
        return True

    def discard(self) -> None:
        remove(self._entry.folder)

    @property
    def _file(self) -> Path:
        return self._entry.folder / _STATE_FILE
