# Coronary disease at four hospitals (Janosi, Steinbrunn, Pfisterer and Detrano, 1988), one row a patient.
# Make the table with prepare_heart.py, then:
#   fedward simulate examples/heart.yaml --data heart.csv --site-column site --out runs/heart
name: heart
title: Coronary artery disease at angiography
intended_use: Research only. An example of a table of one row a patient.
event_rate: 0.5

time_axis: none
endpoint: {label: disease}

# Centres and scales are round values for adults who are referred for angiography.
features:
  age: {centre: 55, scale: 10, range: [18, 110], expect: raises}
  sex: {kind: binary, centre: 0.7, scale: 0.5, expect: raises}               # 1 is male
  cp:                                                                        # chest pain
    kind: category
    scale: 0.5
    levels: {1: [typical angina], 2: [atypical angina], 3: [non-anginal pain], 4: [asymptomatic]}
    shares: {1: 0.1, 2: 0.2, 3: 0.2, 4: 0.5}
  trestbps: {centre: 130, scale: 20, range: [0, 300], expect: raises}        # resting pressure, mmHg
  chol: {centre: 240, scale: 60, range: [50, 800], expect: raises, indicate_missing: true, units: {mg/dl: 1, mmol/l: 38.67}}
  fbs: {kind: binary, centre: 0.15, scale: 0.5, expect: raises}              # fasting glucose over 120 mg/dl
  restecg: {kind: category, levels: [0, 1, 2], shares: {0: 0.6, 1: 0.2, 2: 0.2}}
  thalach: {centre: 140, scale: 25, range: [40, 250], expect: lowers}        # highest heart rate under exercise
  exang: {kind: binary, centre: 0.4, scale: 0.5, expect: raises}             # angina under exercise
  oldpeak: {centre: 1, scale: 1, range: [-5, 10], expect: raises}            # ST depression, mm

privacy: {epsilon: 1}
