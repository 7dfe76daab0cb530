# The checkpoint's own VAE.
_target_: pipelines.stages.decode_video.FullDecoder
