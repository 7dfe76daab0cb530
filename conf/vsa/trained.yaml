# FastH3's tiles and gates. By default at the sparsity that they were trained for.
_target_: components.h3.attention.Trained
sparsity: null
dense_steps: 0
dense_layers: []
precision: auto  # or fp8, for Q, K and V in the sparse calls
exact: auto
