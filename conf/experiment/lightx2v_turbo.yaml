# @package _global_
# LightX2V as TeleFuser's author measured it: unquantized, the adapter as a branch, Sol with no prefix sink.
defaults:
  - override /adapter: turbo_lora
  - override /quantization: none
  - override /vsa: sol

prompt_cache: false  # the peer encodes the prompt for every request
adapter: {mode: branch}
vsa: {tau: 1.5, variance: diag, dense_prefix: false, dense_steps: 1, dense_layers: [0]}
hardware:
  fuse_passes: false
  placement: {text_encoder: streamed, transformer: resident, vae: staged}
