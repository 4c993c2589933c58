# A yes/no outcome from a table of one row a patient. Each site has a table with patient_id and the columns below.
name: my-study
title: What is predicted, and for whom
intended_use: Research only.
event_rate: 0.2               # roughly; training corrects it

time_axis: none
endpoint: {label: disease}    # a yes/no column

# Every centre, scale, share and expected direction is public: take them from the literature, never from your data.
features:
  age: {centre: 60, scale: 12, range: [18, 110], required: true, expect: raises}
  sex: {kind: binary, centre: 0.5, scale: 0.5, levels: {F: [female], M: [male]}}
  creatinine:
    centre: 80                # a typical value
    scale: 0.35               # a typical distance from it; with `log`, in natural-log units
    log: true
    range: [10, 2000]         # a value outside is an error
    units: {umol/l: 1, mg/dl: 88.4}
    indicate_missing: true    # that it was not measured is an input too
  smoking:
    kind: category
    levels: {never: [], former: [ex], current: []}    # each with its other spellings
    shares: {never: 0.5, former: 0.3, current: 0.2}
    expect: {current: raises}

# include: {age: {min: 40}}                   # who is in the study
# subgroups: {sex: {}, age: {cuts: [65]}}     # test results for each
# ratios: [age, sex, smoking]                 # odds ratios, which need thousands of patients

# One epsilon for each patient covers the model and every figure. `fedward privacy` says if the study is large enough.
privacy: {epsilon: 3}
