# The recipe of NeuroFATE MS as published. It has no bound on epsilon: see docs/papers.md.
extends: ms
name: ms-paper
title: Multiple sclerosis progression within 6 months, by the published recipe
event_rate: 0.287
endpoint: simple
standardise: site
deal_by: window
split: {by: time, validation: 0.1, test: 0.2}
threshold: youden
recalibrate: false

model: {linear_path: false, memory_path: false, deep_weight: 1, stream_pace: 1}
augmentation: {method: proxiwganp}
privacy: {epsilon: 28.7, sigma: 0.5, site_samples: 223}
training:
  rounds: 100
  local_epochs: 5
  batch_size: 16
  optimiser: adamw
  learning_rate: 0.001
  weight_decay: 0.01
  clip: 1
  clip_per: sample
  loss: focal
  pgd: {steps: 8}
  aggregation: size
  momentum: 0
  averaging: 0
  tolerated_noise: null
