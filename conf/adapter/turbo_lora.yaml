# LightX2V's Turbo LoRA: 8 forwards, shifts 6 and 3.
defaults:
  - lora
  - _self_

path: ${model.adapters.turbo_lora}
recipe: turbo_8step_768p
