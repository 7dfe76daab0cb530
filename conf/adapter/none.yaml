_target_: components.weights.adapters.settings.AdapterStack
layers: []
