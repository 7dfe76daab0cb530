hydra:
  runtime:
    choices:
      hardware: cpu
      model: mini
      adapter: none
      quantization: none
      scheduler: auto
      vsa: auto
      pipeline: generate
      logger: local
      experiment: null
h3run:
  format: 1
  fingerprint: f7c9b5df2443e1816196fca4
