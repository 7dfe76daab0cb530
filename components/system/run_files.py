"""These are the names of the files in a run's folder."""

RESULT = "result.json"
VIDEO = "video.mp4"
LATENTS = "latents.safetensors"
PREVIEW = "preview.png"
