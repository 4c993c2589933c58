# Eye examinations of Kim, Cho and Oh (PLoS ONE, 2017), held as three silos and a label site.
# Make the data folder with prepare_kim2017.py. Centres and scales are usual values in a glaucoma clinic.
name: kim2017
kind: vertical
title: Glaucoma from pressure, visual field and OCT
event_rate: 0.6
sample_key: examination

privacy: {epsilon: 0.5, samples_per_patient: 2}

modalities:
  clinical:
    kind: table
    numeric:
      age: {centre: 55, scale: 15, min: 0, max: 120}
      pressure: {centre: 18, scale: 5, min: 2, max: 80} # mmHg
      cornea: {centre: 545, scale: 35, min: 300, max: 800} # micrometres
  field:
    kind: table
    numeric:
      md: {centre: -4, scale: 6, min: -40, max: 10} # mean deviation, dB
      psd: {centre: 4, scale: 3.5, min: 0, max: 25} # pattern standard deviation, dB
      ght: {centre: 1, scale: 1, min: 0, max: 2} # hemifield test, from within to outside normal limits
  oct:
    kind: table
    numeric:
      rnfl: {centre: 85, scale: 20, min: 0, max: 250} # nerve fibre layer, micrometres

sites:
  - holds: [clinical]
  - holds: [field]
  - holds: [oct]
  - holds: [labels]
