hydra:
  runtime:
    choices:
      hardware: cpu
      model: mini
      adapter: turbo_lora_4step
      quantization: none
      scheduler: auto
      vsa: auto
      pipeline: generate
      logger: local
      experiment: null
h3run:
  format: 1
  fingerprint: 9ca3972bbdf16efc65648d71
