hydra:
  runtime:
    choices:
      hardware: cpu
      model: mini
      adapter: fasth3_dense
      quantization: fp8
      scheduler: auto
      vsa: sol
      pipeline: generate
      logger: local
      experiment: telefuser_fasth3
h3run:
  format: 1
  fingerprint: 7b3bccc725c07e5aa8efadb8
