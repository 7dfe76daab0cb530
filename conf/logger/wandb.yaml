_target_: components.tracking.loggers.WandbLogger
project: h3run
entity: null
mode: auto
timeout_seconds: 60.0
