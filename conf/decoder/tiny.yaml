# TAEH3, for drafts. By default it is fetched from its pinned address.
_target_: components.weights.sources.tiny_decoder.TinyDecoder
path: null
exact: full
