# @package _global_
# LightX2V as it ships: the 4-step adapter, and the transformer streamed block by block.
defaults:
  - lightx2v_turbo
  - _self_
  - override /adapter: turbo_lora_4step

hardware:
  placement: {transformer: streamed}
