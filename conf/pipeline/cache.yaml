# Lists the cache. pipeline.remove takes an entry's key, the start of one, a kind of entry, or all.
task: tool
remove: null
stages:
  cache:
    _target_: pipelines.stages.tools.manage_cache
    reads: {settings: settings, log: log}
    remove: ${pipeline.remove}
