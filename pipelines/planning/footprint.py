"""This module estimates how much memory or disk each kind of work needs, without importing a tensor framework."""

from dataclasses import dataclass, replace
from math import prod

from components.backends.hardware import Hardware, LargeModel
from components.backends.mlx import footprint as mlx
from components.backends.shares import head_rounds, length
from components.h3.config import SHARED_UNIT, VECTORS_PER_MODALITY, TransformerConfig
from components.h3.decoding import TILE_LATENTS, WINDOW_LATENTS, tile_spans
from components.h3.geometry import CHUNK_FRAMES, PIXELS_PER_LATENT, Geometry
from components.h3.layout import Slot
from components.h3.prompt import TEXT_ENCODER_LAYERS
from components.request.film import Film
from components.request.recordings import SAMPLES_PER_LATENT, Frames, Waveform

SCRATCH_BYTES = 750 << 20  # the chunks that the plain passes and sparse attention work on
DECODING_BYTES = 400 << 20  # the float32 chunks that a quantized matrix is decoded through
LAYERS_IN_FLIGHT = 3
VAE_LAYERS = 36
MP4_BYTES_PER_PIXEL = 0.25  # several times what CRF 18 takes


@dataclass(frozen=True)
class Footprint:
    working: float = 0  # on the device, beside the large model's weights
    model: LargeModel | None = None
    weights: float = 0
    streamed: float = 0  # what is on the device of `weights` when they are streamed
    host: float = 0
    kept_on_host: float = 0  # by a model that is kept between requests
    small_model: float = 0  # the part of `working` that is a small model's weights, which a session may keep
    metal_scratch: float = 0  # what Metal's kernels need beyond `working`
    on_every_rank: bool = False  # of a split clip; otherwise it is the first rank's alone
    handed_on: bool = False  # the large model stays on the device for as long as the stage's result is read


@dataclass(frozen=True)
class TransformerSize:
    config: TransformerConfig
    hardware: Hardware
    bits_per_weight: float | None  # None if unquantized
    branch_bytes: int
    steps: int

    @property
    def stored_bytes(self) -> int:
        config = self.config
        blocks = config.blocks * self._unit("blocks.0") + config.refiner_blocks * self._unit("refiner.0")
        return self._unit(SHARED_UNIT) + blocks

    def converting(self) -> Footprint:
        """Estimates the need of filling the weight cache.

        One unit is packed at a time, from a few float32 rows at a time.
        """
        return Footprint(host=1.2 * self._unit("blocks.0") + 4 * self._table)

    def loading(self) -> Footprint:
        block = self._unit("blocks.0")
        weights, streamed = self.stored_bytes + self.branch_bytes, self._unit(SHARED_UNIT) + LAYERS_IN_FLIGHT * block
        host = 1.4 * block + 4 * self._table
        return Footprint(0, "transformer", weights, streamed, host, on_every_rank=True, handed_on=True)

    def denoising(self, rows: int, keeps_residuals: bool = False) -> Footprint:
        config, hardware = self.config, self.hardware
        all_rows, rows = rows, -(-rows // hardware.ranks)
        if hardware.backend == "mlx":
            quantized, on_metal = self.bits_per_weight is not None, hardware.device == "metal"
            activations = mlx.activation_bytes(config, rows, hardware.item_bytes, quantized, on_metal)
        else:
            widest = max(6 * config.inner + 2 * config.hidden, 3 * config.ffn + 3 * config.hidden)
            activations = rows * widest * hardware.item_bytes
            activations += min(activations, SCRATCH_BYTES)
            if hardware.ranks > 1:  # Q, K, V, the gate and the result of one exchange, and what is being sent
                heads = length(head_rounds(config.heads, hardware.ranks, hardware.device)[0][0])
                activations += 6 * all_rows * heads * config.head_dim * hardware.item_bytes
        if keeps_residuals:
            activations += 4 * rows * config.hidden * hardware.item_bytes
        return Footprint(activations + self._table, host=self._table, on_every_rank=True)

    @property
    def _table(self) -> int:
        vectors = self.steps * self.config.blocks * len(Slot) * VECTORS_PER_MODALITY
        return vectors * self.config.hidden * self.hardware.item_bytes

    def _unit(self, unit: str) -> int:
        matrices = self.config.matrix_weights(unit)
        others = sum(prod(shape) for shape in self.config.unit_shapes(unit).values()) - matrices
        return int(matrices * (self.bits_per_weight or 8 * self.hardware.item_bytes) / 8) + 4 * others


def encoding_prompt(
    hardware: Hardware, text_weights: int, stored_bits: float | None, vision_weights: int, tokens: int
) -> Footprint:
    """Estimates the text encoder's need.

    `stored_bits` is what a weight takes if the encoder is quantized. On torch, its layers are held that way.
    """
    item, layer = hardware.item_bytes, text_weights // (TEXT_ENCODER_LAYERS + 2)  # the embeddings are about two layers
    layer_bytes: float = layer * item
    if hardware.backend == "mlx":
        streamed = layer_bytes
        working = mlx.text_encoder_bytes(layer, vision_weights, tokens, item) - streamed
    else:
        working = item * (vision_weights + 6 * tokens * layer**0.5)
        if stored_bits:
            working += layer_bytes + min(4 * layer, DECODING_BYTES)  # the one layer that is decoded
            layer_bytes = layer * stored_bits / 8
        streamed = LAYERS_IN_FLIGHT * layer_bytes
    weights = TEXT_ENCODER_LAYERS * layer_bytes
    return Footprint(working, "text_encoder", weights, streamed, 0, 2 * layer * item, item * vision_weights)


def encoding_pictures(weights: int, geometry: Geometry) -> Footprint:
    """Estimates a still's need. Both back ends run the same convolutions on one float32 tile at a time."""
    return Footprint(weights and mlx.picture_encoder_bytes(weights, geometry), small_model=4 * weights)


def encoding_given(picture_weights: int, audio_weights: int, film: Film) -> Footprint:
    """Returns the largest need among those of a still, one tile of a video's chunk, and one sound."""
    recordings = film.recordings.values()
    pictures = [recording for recording in recordings if isinstance(recording, Frames)]
    side = TILE_LATENTS * PIXELS_PER_LATENT
    has_only_keyframes = len(pictures) == len(film.keyframes)
    still = encoding_pictures(picture_weights, film.window if has_only_keyframes else Geometry(side, side, 1)).working
    # About eight maps of the first layers' width are alive at once. That width goes as the root of the weights.
    chunk = 8 * CHUNK_FRAMES * side**2 * picture_weights**0.5 / 100
    video = 4 * (picture_weights + chunk) if any(frames.count > 1 for frames in pictures) else 0
    latents = max((recording.latents for recording in recordings if isinstance(recording, Waveform)), default=0)
    sound = 4 * (audio_weights + 8 * 2 * latents * SAMPLES_PER_LATENT * audio_weights**0.5 / 140)
    pixels = sum(3 * frames.count * frames.width * frames.height for frames in pictures)
    working, small_model = max(still, video, sound), 4 * (picture_weights + audio_weights)
    video_on_metal = video + mlx.convolution_scratch_bytes(chunk / (8 * CHUNK_FRAMES)) if video else 0
    return Footprint(working, host=pixels, small_model=small_model, metal_scratch=max(0, video_on_metal - working))


def decoding_audio(weights: int, geometry: Geometry) -> Footprint:
    return Footprint(4 * (weights + 2 * geometry.audio_latents * 800 * 128), small_model=4 * weights)


def decoding_video(hardware: Hardware, weights: int, geometry: Geometry) -> Footprint:
    item = 4 if (hardware.backend, hardware.device) == ("torch", "cpu") else hardware.item_bytes
    if hardware.backend == "mlx":
        working: float = mlx.video_decoder_bytes(weights, geometry, item) - weights * item
    else:
        tiles = prod(len(tile_spans(latents)) for latents in geometry.video_shape[2:])
        batch_rows = (
            (min(-(-tiles // hardware.ranks), 28) if hardware.device == "cuda" else 1)
            * WINDOW_LATENTS
            * TILE_LATENTS**2
        )
        width = (weights / VAE_LAYERS / 16) ** 0.5  # a layer has 16 width^2 weights
        pixels = min(tiles * (TILE_LATENTS * PIXELS_PER_LATENT) ** 2, 2 * geometry.width * geometry.height)
        chunk = 4 * WINDOW_LATENTS * 3 * 4 * pixels
        working = batch_rows * width * (16 * item + 12) + 2.5 * chunk
    arriving = 4 if hardware.device == "cuda" else item  # the released float32 is cast by the GPU
    streamed = LAYERS_IN_FLIGHT * weights * arriving / VAE_LAYERS
    return Footprint(working, "vae", weights * item, streamed, on_every_rank=True)


def decoding_tiny(geometry: Geometry) -> Footprint:
    return Footprint(mlx.tiny_decoder_bytes(geometry))


def output_bytes(film: Film) -> int:
    """Returns the most that a run's folder takes."""
    canvas, output = film.window.width * film.window.height, prod(film.output_size)
    latents = 4 * 96 * sum(replace(film.window, frames=scene.frames).video_rows for scene in film.scenes)
    coded = MP4_BYTES_PER_PIXEL * output * (film.frames + film.first_decoded_frame)  # footage is also kept as a copy
    pictures = [recording for recording in film.recordings.values() if isinstance(recording, Frames)]
    copies = sum(3 * frames.count * frames.width * frames.height for frames in pictures)
    return int(latents + coded + copies + 6 * canvas + 2**20)
