prompt: ${text:'A red ball bouncing on grass at night'}
prompt_file: null
keyframe_opening: false
first_frame: null
last_frame: null
fit: crop
width: 64
height: 64
aspect_ratio: null
frames: 22
duration: null
seed: 0
output_dir: null
cache_dir: ${text:'/cache'}
replay: ${text:'/runs/sweep/0'}
dry_run: false
progress: bar
repeats: 1
reference: false
weight_cache: true
prompt_cache: true
keep_loaded: false
model:
  _target_: components.weights.model.ModelSettings
  path: ${bundled:mini}
  transformer: null
  qkv_order: auto
  download_again: false
  width: 160
  height: 160
  frames: 39
  trained_frames:
  - 39
  - 39
  steps: 16
  prompt: ${text:'A red ball bouncing on grass at night'}
  keyframe_prompt: ${text:'A ball bouncing'}
  adapters:
    turbo_lora: ${bundled:adapters/turbo_lora.safetensors}
    turbo_lora_4step: ${bundled:adapters/turbo_lora.safetensors}
    fasth3_dense: ${bundled:adapters/fasth3_dense.safetensors}
    fasth3_vsa: ${bundled:adapters/fasth3_vsa.safetensors}
adapter:
  _target_: components.weights.adapters.settings.AdapterLayer
  path: ${model.adapters.fasth3_dense}
  strength: 1.0
  alpha: null
  mode: auto
  qkv_order: auto
  recipe: fasth3
quantization:
  _target_: null
  needs: {}
scheduler:
  _target_: components.h3.schedule.Scheduler
  grid: auto
  steps: null
  video_shift: null
  audio_shift: null
vsa:
  _target_: components.h3.attention.Auto
  sparsity: null
  dense_steps: 0
  dense_layers: []
pipeline:
  task: generate
  stages:
    download:
      _target_: pipelines.stages.files.gather_files
      reads:
        plan: plan
        engine: engine
        log: log
    keyframes:
      _target_: pipelines.stages.conditioning.save_keyframes
      reads:
        plan: plan
        log: log
    encode_prompt:
      _target_: pipelines.stages.conditioning.encode_prompt
      reads:
        plan: plan
        engine: engine
        log: log
        files: download
        keyframes: keyframes
    encode_keyframes:
      _target_: pipelines.stages.conditioning.encode_keyframes
      reads:
        plan: plan
        engine: engine
        keyframes: keyframes
    load:
      _target_: pipelines.stages.loading.load_transformer
      reads:
        plan: plan
        engine: engine
        log: log
        files: download
    warm_up:
      _target_: pipelines.stages.denoising.warm_up
      reads:
        plan: plan
        model: load
        prompt: encode_prompt
    denoise:
      _target_: pipelines.stages.denoising.denoise
      reads:
        plan: plan
        engine: engine
        log: log
        model: load
        prompt: encode_prompt
        keyframes: encode_keyframes
    save_latents:
      _target_: pipelines.stages.latents.save_latents
      reads:
        settings: settings
        log: log
        latents: denoise
    decode_audio:
      _target_: pipelines.stages.decoding.decode_audio
      reads:
        plan: plan
        engine: engine
        latents: save_latents
    decode_video:
      _target_: pipelines.stages.decoding.decode_video
      reads:
        plan: plan
        engine: engine
        log: log
        latents: save_latents
        sound: decode_audio
        keyframes: keyframes
logger:
  _target_: components.tracking.loggers.LocalLogger
hardware:
  _target_: components.hardware.Hardware
  backend: torch
  device: cpu
  dtype: float32
  kernels: fast
  fuse_passes: true
  placement: auto
  memory_gib: null
  host_memory_gib: null
  assumed_memory_gib: null
  default_canvas_limit: null
