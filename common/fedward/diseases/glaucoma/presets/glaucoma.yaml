name: glaucoma
kind: vertical
title: Glaucoma screening from notes, photographs and pressure curves
intended_use: >-
  Research only. Ranks adults who were referred to an eye clinic by their risk of glaucoma, to help decide who is
  examined first. It makes no diagnosis, and a low risk does not rule glaucoma out.
event_rate: 0.35

privacy: {epsilon: 0.5, samples_per_patient: 2}

modalities:
  # With real data, name a folder of public notes or photographs like your own as each reference.
  notes:
    kind: text
    reference: synthetic:glaucoma
  images:
    kind: image
    reference: synthetic:glaucoma
  # One day of readings. `time` is the hour of the day; both channels are in mmHg.
  signals:
    kind: signal
    end: 24
    length: 25
    channels:
      iop: {centre: 17, scale: 4, min: 2, max: 80}
      pulse_amplitude: {centre: 3, scale: 1.2, min: 0, max: 12}

sites:
  - holds: [notes]
  - holds: [notes]
  - holds: [notes]
  - holds: [images]
  - holds: [images]
  - holds: [images]
  - holds: [signals]
  - holds: [signals]
  - holds: [signals]
  - holds: [labels]
