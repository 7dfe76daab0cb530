# Computes a fixed list of steps: by default SGLang's, stretched to the schedule.
_target_: components.h3.step_cache.FixedSteps
computed: null
exact: none
