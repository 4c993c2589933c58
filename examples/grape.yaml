# GRAPE (Huang et al., Scientific Data, 2023): photographs, OCT and pressure series, by eye within patient.
# Make the data folder with prepare_grape.py. Centres and scales are usual values in treated glaucoma.
name: grape
kind: vertical
title: Severity of glaucoma from photographs, OCT and pressure
intended_use: >-
  Research only. Every eye has glaucoma, and the pressure series follows the labelled field test,
  so this measures association with severity and is no screening model.
event_rate: 0.35
sample_key: eye

privacy: {epsilon: 0.5, samples_per_patient: 2}
labels:
  rule: The mean sensitivity of the eye's baseline visual field is under 20 dB.

modalities:
  images:
    kind: image
  oct:
    kind: table
    numeric: # nerve fibre layer, micrometres
      mean: {centre: 80, scale: 18, min: 0, max: 300}
      superior: {centre: 95, scale: 25, min: 0, max: 300}
      nasal: {centre: 65, scale: 18, min: 0, max: 300}
      inferior: {centre: 95, scale: 28, min: 0, max: 300}
      temporal: {centre: 65, scale: 18, min: 0, max: 300}
  pressure: # `time` is years since baseline
    kind: signal
    end: 5
    length: 16
    max_gap: 6
    window: 5
    jitter: 1.0
    full_readings: 3
    channels:
      iop: {centre: 16, scale: 4, min: 2, max: 80}

sites:
  - holds: [images]
  - holds: [oct]
  - holds: [pressure]
  - holds: [labels]
