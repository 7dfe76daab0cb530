# mini's transformer, trained further to continue a clip. For windows and continue_from.
defaults:
  - mini
  - _self_

transformer: ${bundled:mini_long}
