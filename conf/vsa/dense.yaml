_target_: components.h3.attention.Dense
exact: auto
