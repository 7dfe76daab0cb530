"""These scores need a pretrained model. Each model is loaded on first use, and then stays loaded."""

import importlib.util
import re
import unicodedata
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from components.scores.scoring import Direction
from components.system.errors import ResourceError
from components.system.files import user_path

if TYPE_CHECKING:
    from components.scores.clip import Clip

_DINO_SHORT_EDGE = 224
_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)
_SIGLIP_TOKENS = 64
_WHISPER_RATE, _WHISPER_SECONDS = 16_000, 30
_DIALOGUE = re.compile(r"<d>\s*(?:\[([^\]]*)\])?(.*?)</d>", re.DOTALL)
_MARKUP = re.compile(r"<d>.*?</d>|<[^>]*>|\[Shot \d+\]|\(S\d+\)|^\w+_\w+:", re.DOTALL | re.MULTILINE)
_WRITTEN_WITHOUT_SPACES = re.compile("([\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af])")


@dataclass(frozen=True)
class Consistency:
    """Measures how much each frame resembles the one before and the first of its shot, in DINOv2's features."""

    model: str
    device: str = "cpu"
    frames_per_second: float = 4.0
    direction: Direction = "higher"

    def of_clip(self, clip: "Clip") -> float | None:
        stride = max(1, round(clip.frame_rate / self.frames_per_second))
        similarities = []
        shot_start, first, previous = 0, None, None
        for frame in clip.frames():
            if frame.index in clip.cuts:
                shot_start, first = frame.index, None
            if (frame.index - shot_start) % stride:
                continue
            features = self._features(frame.rgb())
            if first is None:
                first = features
            else:
                similarities.append((max(0.0, float(features @ previous)) + max(0.0, float(features @ first))) / 2)
            previous = features
        return fmean(similarities) if similarities else None

    def _features(self, rgb: np.ndarray) -> Any:
        import torch
        from PIL import Image

        height, width, _ = rgb.shape
        scale = _DINO_SHORT_EDGE / min(height, width)
        resized = Image.fromarray(rgb).resize((int(width * scale), int(height * scale)), Image.Resampling.BICUBIC)
        pixels = (np.asarray(resized, np.float32) / 255 - _IMAGENET_MEAN) / _IMAGENET_DEVIATION
        model = _load_model("AutoModel", self.model, self.device)
        with torch.inference_mode():
            class_token = model(torch.from_numpy(pixels).permute(2, 0, 1)[None].to(self.device)).pooler_output[0]
            return torch.nn.functional.normalize(class_token, dim=0)


@dataclass(frozen=True)
class PromptMatch:
    """Measures the cosine between evenly spaced frames and the start of the prompt, in SigLIP's features."""

    model: str
    device: str = "cpu"
    frames: int = 8
    direction: Direction = "higher"

    def of_clip(self, clip: "Clip") -> float | None:
        import torch
        from PIL import Image

        # A rewritten prompt would give each configuration another text to match.
        prompt = clip.given_prompt or clip.prompt
        text = " ".join(_MARKUP.sub(" ", prompt).lower().split())  # SigLIP was trained on lower case
        if not text:
            return None
        model, tokenizer = _load_model("AutoModel", self.model, self.device), _load("AutoTokenizer", self.model)
        size = (model.config.vision_config.image_size,) * 2
        chosen = set(np.linspace(0, clip.frame_count - 1, self.frames).round())
        pictures = [
            np.asarray(Image.fromarray(frame.rgb()).resize(size, Image.Resampling.BILINEAR), np.float32)
            for frame in clip.frames()
            if frame.index in chosen
        ]
        pixels = torch.from_numpy(np.stack(pictures) / 127.5 - 1).permute(0, 3, 1, 2)
        tokens = tokenizer(text, padding="max_length", truncation=True, max_length=_SIGLIP_TOKENS, return_tensors="pt")
        with torch.inference_mode():
            output = model(input_ids=tokens.input_ids.to(self.device), pixel_values=pixels.to(self.device))
        return float((output.image_embeds @ output.text_embeds[0]).mean())


@dataclass(frozen=True)
class WordError:
    """Measures the word error rate of Whisper's transcript against the prompt's dialogue."""

    model: str
    device: str = "cpu"
    direction: Direction = "lower"

    def __post_init__(self) -> None:
        if not importlib.util.find_spec("jiwer"):  # This is checked now, and not after a long render.
            raise ResourceError("The score word_error needs jiwer. Install it with: pip install 'h3run[scores]'")

    def of_clip(self, clip: "Clip") -> float | None:
        import jiwer
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        lines = _DIALOGUE.findall(clip.prompt)
        if not lines:
            return None
        # Whisper takes one language. Where the dialogue has several, or does not say, it chooses by itself.
        languages = {language.strip().lower() for language, _ in lines}
        language = TO_LANGUAGE_CODE.get(languages.pop()) if len(languages) == 1 else None
        expected = self._normalized(" ".join(text for _, text in lines), language)
        if not expected:
            return None
        return float(jiwer.wer(expected, self._normalized(self.transcribe(clip, language), language)))

    def transcribe(self, clip: "Clip", language: str | None) -> str:
        from scipy.signal import resample_poly

        if clip.sound is None or not clip.sound[0].any():  # Whisper invents words in silence.
            return ""
        samples, rate = clip.sound
        mono = resample_poly(samples.mean(axis=0), _WHISPER_RATE, rate)
        is_long = len(mono) > _WHISPER_SECONDS * _WHISPER_RATE
        processor = _load("WhisperProcessor", self.model)
        inputs = processor.feature_extractor(
            mono,
            sampling_rate=_WHISPER_RATE,
            truncation=False,
            padding="longest" if is_long else "max_length",
            return_attention_mask=True,
            return_tensors="pt",
        )
        model = _load_model("WhisperForConditionalGeneration", self.model, self.device)
        tokens = model.generate(
            **inputs.to(self.device), language=language, task="transcribe", return_timestamps=is_long, num_beams=1
        )
        return str(processor.tokenizer.decode(tokens[0], skip_special_tokens=True))

    def _normalized(self, text: str, language: str | None) -> str:
        text = unicodedata.normalize("NFKC", text).lower()
        if language == "en":  # Whisper's own rules make "4" and "four" the same word.
            text = _load("WhisperProcessor", self.model).tokenizer.normalize(text.replace("\u2019", "'"))
        text = "".join(letter for letter in text if not unicodedata.category(letter).startswith("P"))
        return " ".join(_WRITTEN_WITHOUT_SPACES.sub(r" \1 ", text).split())


@cache
def _load_model(class_name: str, name: str, device: str) -> Any:
    return _load(class_name, name).float().to(device).eval()


@cache
def _load(class_name: str, name: str) -> Any:
    """Loads a model or its processor from a folder, or else from the hub."""
    import transformers

    source = str(user_path(name)) if user_path(name).is_dir() else name
    try:
        return getattr(transformers, class_name).from_pretrained(source)
    except (OSError, ValueError) as error:
        raise ResourceError(
            f"{name} cannot be loaded ({str(error).splitlines()[0]}). Give the scorer's model as a folder or as a "
            "name on the hub, and then run pipeline=score."
        ) from error
