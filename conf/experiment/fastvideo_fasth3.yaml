# @package _global_
# FastVideo's settings: unquantized, the adapter merged, dense attention.
defaults:
  - override /adapter: fasth3_dense
  - override /quantization: none
  - override /vsa: dense

prompt_cache: false  # the peer encodes the prompt for every request
adapter: {mode: merge}
hardware:
  # The whole encoder does not fit on an H100 beside the BF16 transformer, so it leaves pinned memory layer by layer.
  placement: {text_encoder: streamed, transformer: resident, vae: staged}
