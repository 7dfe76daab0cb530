hydra:
  runtime:
    choices:
      hardware: cpu
      model: mini
      adapter: fasth3_dense
      quantization: none
      scheduler: auto
      vsa: sol
      pipeline: generate
      logger: local
      experiment: telefuser_fasth3
h3run:
  format: 1
  fingerprint: 79097572ae416ab543cf003c
