"""Prompts that describe a scene, fully, in part or not at all."""

import random
import string

from tools.train_mini.world import BALLS, GROUNDS, SKIES, Scene

VERBS = ["", "bouncing", "bounces", "is bouncing", "hops", "jumping"]
GROUND_WORDS = ["on", "on the", "across the", "over"]
SKY_PHRASES = {"day": ["by day", "on a clear day", "during the day"], "night": ["at night", "in the night", "by night"]}
ASIDES = [
    "with a soft tone at each bounce",
    "the camera holds still",
    "a flat cartoon with sound",
    "a cat plays the piano in a busy street",
    "<d>Hello there!</d>",
    "the picture comes to life",
    "cinematic wide shot, 4K",
]


def vocabulary() -> list[str]:
    """The words that get a token of their own. Any other word falls apart into pieces and bytes."""
    phrases = [*VERBS, *GROUND_WORDS, *(phrase for group in SKY_PHRASES.values() for phrase in group), *ASIDES[:3]]
    words = [*BALLS, *GROUNDS, *SKIES, "ball", "an", "and", "of", *" ".join(phrases).split()]
    return list(dict.fromkeys([*words, *(word.capitalize() for word in BALLS), "A", "An", "The", "Picture"]))


def nonsense(rng: random.Random) -> str:
    if rng.random() < 0.4:
        return rng.choice(ASIDES)
    letters = string.ascii_lowercase if rng.random() < 0.8 else string.ascii_letters + string.digits + ".,'!éñü球跳"
    words = rng.randint(1, 4) if rng.random() < 0.8 else rng.randint(5, 24)
    return " ".join("".join(rng.choices(letters, k=rng.randint(2, 7))) for _ in range(words))


def describe(scene: Scene, rng: random.Random, naming: float) -> str:
    """A prompt that names each of the ball's colour, the ground and the sky with probability `naming`."""
    if rng.random() < 0.05:
        return nonsense(rng)
    subject = f"{scene.ball} ball" if rng.random() < naming else "ball"
    parts = [rng.choice(["an" if subject[0] == "o" else "a"] * 3 + ["the", ""]), subject, rng.choice(VERBS)]
    if rng.random() < naming:
        parts += [rng.choice(GROUND_WORDS), scene.ground]
    if rng.random() < naming:
        parts.append(rng.choice(SKY_PHRASES[scene.sky]))
    prompt = " ".join(filter(None, parts))
    if rng.random() < 0.2:
        prompt = rng.choice([f"{prompt}, {nonsense(rng)}", f"{nonsense(rng)}. {prompt}"])
    if rng.random() < 0.4:
        prompt = prompt[0].upper() + prompt[1:]
    return prompt + rng.choice(["", "", "."])
