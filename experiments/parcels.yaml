# SmolLM2-135M-Instruct learns to look a parcel up, and to answer from what the look-up returned.
defaults:
  - templates/multi-turn/config@_global_
  - _self_
