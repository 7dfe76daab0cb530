# FastH3 V1 as an adapter: four rungs, dense attention.
defaults:
  - lora
  - _self_

path: ${model.adapters.fasth3_dense}
recipe: fasth3
