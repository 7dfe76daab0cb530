# `reads` gives each argument its value: another stage's result, one of the job's inputs (settings, plan, engine, log),
# or a part of either. A stage runs after those it reads and those in `after`, and otherwise in this order.
stages:
  download:
    _target_: pipelines.stages.files.gather_files
    reads:
      transformer: plan.transformer
      parts: plan.parts
      tiny: settings.decoder
      use_cache: settings.run.weight_cache
      cache: plan.cache
      engine: engine
      log: log
  keyframes:
    _target_: pipelines.stages.conditioning.save_keyframes
    reads: {keyframes: plan.request.keyframes, log: log}
  encode_prompt:
    _target_: pipelines.stages.conditioning.encode_prompt
    after: [download]
    reads:
      prompt: plan.request.prompt
      keyframes: keyframes
      encoder: plan.files.prompt
      width: plan.files.config.text_dim
      use_cache: settings.run.prompt_cache
      cache: plan.cache
      engine: engine
      log: log
  encode_keyframes:
    _target_: pipelines.stages.conditioning.encode_keyframes
    after: [download]
    reads: {keyframes: keyframes, vae: plan.files.picture_encoder, engine: engine, log: log}
  fit_preview:
    _target_: pipelines.stages.preview.fit_preview
    after: [download]
    reads: {wanted: settings.run.preview, vae: plan.files.picture_encoder, cache: plan.cache, engine: engine, log: log}
  load:
    _target_: pipelines.stages.loading.load_transformer
    reads: {files: download, transformer: plan.transformer, keyframes: plan.request.keyframes, engine: engine, log: log}
  warm_up:
    _target_: pipelines.stages.denoising.warm_up
    reads: {request: plan.request, attention: plan.transformer.attention, model: load, prompt: encode_prompt}
  denoise:
    _target_: pipelines.stages.denoising.denoise
    after: [warm_up]
    reads:
      request: plan.request
      schedule: plan.transformer.schedule
      attention: plan.transformer.attention
      model: load
      prompt: encode_prompt
      keyframes: encode_keyframes
      step_cache: settings.step_cache
      preview: fit_preview
      cache: plan.cache
      engine: engine
      log: log
  save_latents:
    _target_: pipelines.stages.latents.save_latents
    reads: {latents: denoise, log: log}
  decode_audio:
    _target_: pipelines.stages.decoding.decode_audio
    reads: {latents: save_latents, vae: plan.files.audio_decoder, engine: engine, log: log}
  decode_video:
    _target_: pipelines.stages.decoding.decode_video
    reads:
      latents: save_latents
      sound: decode_audio
      keyframes: keyframes
      geometry: plan.request.geometry
      vae: plan.files.video_decoder
      tiny: settings.decoder
      cache: plan.cache
      engine: engine
      log: log
