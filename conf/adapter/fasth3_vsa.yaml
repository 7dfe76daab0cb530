# FastH3 V1 as an adapter: four rungs, with gates for trained VSA at sparsity 0.9.
defaults:
  - lora
  - _self_

path: ${model.adapters.fasth3_vsa}
recipe: fasth3
