# TAEH3, for drafts. By default it is fetched from its pinned address.
_target_: pipelines.stages.decode_video.TinyDecoder
path: null
exact: full
