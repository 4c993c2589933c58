# Time to an event, from each visit and those before it. Each site has a table of one row a visit, with patient_id,
# visit_date and the columns below. For multiple sclerosis, write `extends: ms` instead.
name: my-study
title: What is predicted, and for whom
intended_use: Research only.
event_rate: 0.3               # roughly, by the last horizon; training corrects it

time_axis: date               # or `day`, for day numbers
window: 12                    # the most visits that one risk rests on
index_visits: later           # each but a patient's first; or `all`, or `first`
endpoint:
  time: end_date              # when follow-up ended
  status: status              # and why
  event: [1]
  censored: [0]
  horizons: [730, 1825]       # in days; each gets a risk
  event_name: the event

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
  days_since_visit: {derive: interval, centre: 180, scale: 0.7, log: true}

# One epsilon for each patient covers the model and every figure. `fedward privacy` says if the study is large enough.
privacy: {epsilon: 3}
