# Lists the cache. pipeline.remove takes an entry's key, the start of one, a kind of entry, outdated, or all.
remove: null
stages:
  cache:
    _target_: pipelines.stages.tools.manage_cache
    reads: {run: settings.run, log: log}
    remove: ${pipeline.remove}
