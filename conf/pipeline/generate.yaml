# `reads` gives each argument its value: another stage's result, or one of the job's inputs (settings, plan, engine,
# log). A stage runs after those it reads, and otherwise in this order. Any other key is passed as it is.
task: generate
stages:
  download:
    _target_: pipelines.stages.files.gather_files
    reads: {plan: plan, engine: engine, log: log}
  keyframes:
    _target_: pipelines.stages.conditioning.save_keyframes
    reads: {plan: plan, log: log}
  encode_prompt:
    _target_: pipelines.stages.conditioning.encode_prompt
    reads: {plan: plan, engine: engine, log: log, files: download, keyframes: keyframes}
  encode_keyframes:
    _target_: pipelines.stages.conditioning.encode_keyframes
    reads: {plan: plan, engine: engine, keyframes: keyframes}
  load:
    _target_: pipelines.stages.loading.load_transformer
    reads: {plan: plan, engine: engine, log: log, files: download}
  warm_up:
    _target_: pipelines.stages.denoising.warm_up
    reads: {plan: plan, model: load, prompt: encode_prompt}
  denoise:
    _target_: pipelines.stages.denoising.denoise
    reads: {plan: plan, engine: engine, log: log, model: load, prompt: encode_prompt, keyframes: encode_keyframes}
  save_latents:
    _target_: pipelines.stages.latents.save_latents
    reads: {settings: settings, log: log, latents: denoise}
  decode_audio:
    _target_: pipelines.stages.decoding.decode_audio
    reads: {plan: plan, engine: engine, latents: save_latents}
  decode_video:
    _target_: pipelines.stages.decoding.decode_video
    reads: {plan: plan, engine: engine, log: log, latents: save_latents, sound: decode_audio, keyframes: keyframes}
