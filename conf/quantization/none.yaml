# The matrices stay in hardware.dtype.
_target_: null
needs: {}
