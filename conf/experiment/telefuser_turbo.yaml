# @package _global_
# TeleFuser's settings: the adapter merged and then FP8, Sol in FP8, and the whole encoder moved in for each request.
defaults:
  - override /adapter: turbo_lora
  - override /quantization: fp8
  - override /vsa: sol

prompt_cache: false  # the peer encodes the prompt for every request
adapter: {mode: merge}
vsa: {tau: 1.0, variance: exact, dense_prefix: true, dense_steps: 1, dense_layers: [], precision: fp8}
hardware:
  placement: {text_encoder: staged, transformer: resident, vae: staged}
