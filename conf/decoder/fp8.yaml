# The checkpoint's own VAE, with the products of its blocks in FP8. Lossy.
_target_: pipelines.stages.decode_video.Fp8Decoder
exact: full
