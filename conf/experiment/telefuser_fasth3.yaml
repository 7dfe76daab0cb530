# @package _global_
# TeleFuser's settings with FastH3's dense adapter.
defaults:
  - telefuser_turbo
  - _self_
  - override /adapter: fasth3_dense
