# Training-free sparse attention, with the settings of TeleFuser's published comparison.
_target_: components.h3.attention.Sol
tau: 1.0
variance: exact
dense_prefix: true
dense_steps: 1
dense_layers: []
precision: auto  # or fp8, for Q, K and V in the sparse calls
exact: auto
