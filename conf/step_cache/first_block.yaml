# Skips the other blocks while the first one's residual hardly changes.
_target_: components.h3.step_cache.FirstBlock
threshold: 0.08
warm_up_steps: 4
max_skips: 3
exact: none
