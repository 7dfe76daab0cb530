# Fills the weight cache, and renders nothing.
task: convert
stages:
  download:
    _target_: pipelines.stages.files.gather_files
    reads: {plan: plan, engine: engine, log: log}
  convert:
    _target_: pipelines.stages.loading.convert
    reads: {plan: plan, log: log, files: download}
