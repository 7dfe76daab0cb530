# @package _global_
# Four forwards with trained VSA, in FP8.
defaults:
  - override /adapter: fasth3_vsa
  - override /quantization: fp8
