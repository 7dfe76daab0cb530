# Four forwards with trained VSA. The schedule and sparsity come from the checkpoint's sidecar.
defaults:
  - minimax_h3
  - _self_

path: hf://FastVideo/FastVideo-FastH3-4-step-Preview-v1-VSA-DataFree@5ea076f35b84da4c3c82217112fa733d8eea2ae1
