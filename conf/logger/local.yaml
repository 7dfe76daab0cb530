_target_: components.tracking.loggers.LocalLogger
