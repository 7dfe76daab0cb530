# The checkpoint's own VAE.
_target_: null
