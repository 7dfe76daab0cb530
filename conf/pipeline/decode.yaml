# Finishes the run in output_dir, or in replay, from its saved latents.
task: decode
stages:
  download:
    _target_: pipelines.stages.files.download_parts
    reads: {plan: plan, log: log}
  keyframes:
    _target_: pipelines.stages.conditioning.save_keyframes
    reads: {plan: plan, log: log}
  load_latents:
    _target_: pipelines.stages.latents.load_latents
    reads: {plan: plan}
  decode_audio:
    _target_: pipelines.stages.decoding.decode_audio
    reads: {plan: plan, engine: engine, latents: load_latents}
  decode_video:
    _target_: pipelines.stages.decoding.decode_video
    reads: {plan: plan, engine: engine, log: log, latents: load_latents, sound: decode_audio, keyframes: keyframes}
