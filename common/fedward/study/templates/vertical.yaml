# Sites hold different things about the same patients. One has labels.csv: patient_id, eye and label.
name: my-study
kind: vertical
title: What is predicted, and for whom
intended_use: Research only.
event_rate: 0.3               # roughly; training corrects it

sample_key: eye               # leave it out if a patient has one sample

# Every centre, scale, share and expected direction is public: take them from the literature, never from your data.
modalities:
  images:                     # images.csv: patient_id, eye, and the path of each photograph
    kind: image
  clinic:                     # clinic.csv: patient_id, eye, and these columns
    kind: table
    numeric:
      age: {centre: 60, scale: 12, min: 18, max: 110}
      pressure: {centre: 17, scale: 5, min: 0, max: 80}

sites:
  - holds: [images]
  - holds: [clinic, labels]

# Public bounds, to which every site pads its lists.
alignment: {max_patients: 2000, max_samples: 4000}

# One epsilon for each patient covers the model and every figure. `fedward privacy` says if the study is large enough.
privacy: {epsilon: 3}
