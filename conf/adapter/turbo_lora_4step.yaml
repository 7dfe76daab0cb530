# LightX2V's Turbo LoRA: 4 forwards, shifts 6 and 3.
defaults:
  - lora
  - _self_

path: ${model.adapters.turbo_lora_4step}
recipe: turbo_4step_768p
