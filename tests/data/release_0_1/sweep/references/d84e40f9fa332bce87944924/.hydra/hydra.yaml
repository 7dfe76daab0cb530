hydra:
  runtime:
    choices:
      hardware: cpu
      model: mini
      adapter: fasth3_dense
      quantization: none
      scheduler: auto
      vsa: auto
      pipeline: generate
      logger: local
      experiment: null
h3run:
  format: 1
  fingerprint: d84e40f9fa332bce87944924
