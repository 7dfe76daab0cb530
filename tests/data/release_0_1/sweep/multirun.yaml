hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}
  sweep:
    dir: ${output_dir}
    subdir: ${hydra.job.num}
  launcher:
    _target_: hydra._internal.core_plugins.basic_launcher.BasicLauncher
  sweeper:
    _target_: hydra._internal.core_plugins.basic_sweeper.BasicSweeper
    max_batch_size: null
    params: null
  help:
    app_name: ${hydra.job.name}
    header: '${hydra.help.app_name} is powered by Hydra.

      '
    footer: 'Powered by Hydra (https://hydra.cc)

      Use --hydra-help to view Hydra specific help

      '
    template: '${hydra.help.header}

      == Configuration groups ==

      Compose your configuration from those groups (group=option)


      $APP_CONFIG_GROUPS


      == Config ==

      Override anything in the config (foo.bar=value)


      $CONFIG


      ${hydra.help.footer}

      '
  hydra_help:
    template: 'Hydra (${hydra.runtime.version})

      See https://hydra.cc for more info.


      == Flags ==

      $FLAGS_HELP


      == Configuration groups ==

      Compose your configuration from those groups (For example, append hydra/job_logging=disabled
      to command line)


      $HYDRA_CONFIG_GROUPS


      Use ''--cfg hydra'' to Show the Hydra config.

      '
    hydra_help: ???
  hydra_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  job_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  env: {}
  mode: null
  searchpath: []
  callbacks: {}
  output_subdir: null
  overrides:
    hydra: []
    task:
    - width=64
    - height=64
    - frames=22
    - progress=none
    - experiment=telefuser_fasth3
    - quantization=none,fp8
    - reference=true
    - output_dir="${text:'/runs/sweep'}"
  job:
    name: h3run
    chdir: false
    override_dirname: experiment=telefuser_fasth3,frames=22,height=64,output_dir="${text:'/runs/sweep'}",progress=none,quantization=none,fp8,reference=true,width=64
    id: ???
    num: ???
    config_name: config
    env_set: {}
    env_copy: []
    config:
      override_dirname:
        kv_sep: '='
        item_sep: ','
        exclude_keys: []
  runtime:
    version: 1.3.8
    version_base: '1.1'
    cwd: /runs
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: /h3run/conf
      schema: file
      provider: main
    - path: ''
      schema: structured
      provider: schema
    output_dir: ???
    choices:
      experiment: telefuser_fasth3
      hardware: cpu
      logger: local
      pipeline: generate
      vsa: sol
      scheduler: auto
      quantization: fp8
      adapter: fasth3_dense
      model: mini
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: none
      hydra/hydra_logging: none
      hydra/hydra_help: default
      hydra/help: default
      hydra/sweeper: basic
      hydra/launcher: basic
      hydra/output: default
  verbose: false
prompt: null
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
output_dir: ${text:'/runs/sweep'}
cache_dir: null
replay: null
dry_run: false
progress: none
repeats: 1
reference: true
weight_cache: true
prompt_cache: false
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
  prompt: A red ball bouncing on grass at night
  keyframe_prompt: A ball bouncing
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
  mode: merge
  qkv_order: auto
  recipe: fasth3
quantization:
  _target_: components.torch_backend.fp8.Fp8
  needs:
    backend: torch
    bits_per_weight: 8
    width_multiple: 16
    min_capability: 8.9
scheduler:
  _target_: components.h3.schedule.Scheduler
  grid: auto
  steps: null
  video_shift: null
  audio_shift: null
vsa:
  _target_: components.h3.attention.Sol
  tau: 1.0
  variance: exact
  dense_prefix: true
  dense_steps: 1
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
  placement:
    text_encoder: staged
    transformer: resident
    vae: staged
  memory_gib: null
  host_memory_gib: null
  assumed_memory_gib: null
  default_canvas_limit: null
