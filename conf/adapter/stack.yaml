# Several adapters, summed once. Each layer takes the keys of adapter=lora.
_target_: components.weights.adapters.settings.AdapterStack
layers: null
