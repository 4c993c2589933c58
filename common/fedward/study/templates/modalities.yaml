# Each site has its own patients: a folder with labels.csv, and a table for each modality that it has.
name: my-study
kind: horizontal
title: What is predicted, and for whom
intended_use: Research only.
event_rate: 0.3               # roughly; training corrects it

sample_key: eye               # leave it out if a patient has one sample
endpoint: {label: label}      # a yes/no column of labels.csv; or time, status and horizons

# Every centre, scale, share and expected direction is public: take them from the literature, never from your data.
modalities:
  images:                     # images.csv: patient_id, eye, and the path of each photograph
    kind: image
  clinic:                     # clinic.csv: patient_id, eye, and these columns
    kind: table
    numeric:
      age: {centre: 60, scale: 12, min: 18, max: 110}
      pressure: {centre: 17, scale: 5, min: 0, max: 80}

# One epsilon for each patient covers the model and every figure. `fedward privacy` says if the study is large enough.
privacy: {epsilon: 3}
