# Eight forwards with trained VSA. The schedule and sparsity come from the checkpoint's sidecar.
defaults:
  - minimax_h3
  - _self_

path: hf://FastVideo/FastVideo-FastH3-8-Step-V2@3da2ddfe1954d9cda4c05b643dc0f26007a655c5
