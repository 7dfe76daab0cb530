# The matrices stay in hardware.dtype.
_target_: null
text_encoder: null
needs: {}
