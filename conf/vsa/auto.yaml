# Trained VSA where the checkpoint or an adapter has gates, else dense.
_target_: components.h3.attention.Auto
sparsity: null
dense_steps: 0
dense_layers: []
precision: auto  # or fp8, for Q, K and V in the sparse calls
exact: auto
