# The bundled counterpart of FastH3 V2: a sidecar, trained gates and sparsity 0.8.
defaults:
  - mini
  - _self_

path: ${bundled:mini_fast}
