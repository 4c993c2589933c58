# Primary biliary cholangitis: the Mayo Clinic's follow-up visits (Murtaugh et al., Hepatology 1994), as `pbcseq` in
# R's survival package.
#   fedward simulate examples/pbcseq-horizons.yaml --data pbcseq.csv --sites 5 --out runs/pbcseq-horizons
name: pbcseq-horizons
title: Death within 2, 5 and 10 years in primary biliary cholangitis
intended_use: Research only. An example of time to event from visits.
event_rate: 0.5

columns: {patient_id: id, visit_date: day}
time_axis: day
# A liver transplant (status 1) censors follow-up. With `censored: [0], competing: [1]`, the risk is that of
# death before a transplant.
endpoint: {time: futime, status: status, event: [2], censored: [0, 1], horizons: [730, 1826, 3652], event_name: death}

# The five variables of the Mayo risk score, on its scales, and ascites. Centres are round values for a liver clinic.
features:
  age: {centre: 50, scale: 10, range: [18, 100]}                     # years, at entry
  bili: {centre: 1.5, scale: 1, log: true, range: [0, 80], required: true, units: {mg/dl: 1, umol/l: 0.05848}}
  albumin: {centre: 3.5, scale: 0.15, log: true, range: [0.5, 10], units: {g/dl: 1, g/l: 0.1}}
  protime: {centre: 11, scale: 0.12, log: true, range: [5, 100]}     # seconds
  edema: {centre: 0.15, scale: 0.35, range: [0, 1]}                  # 0.5 if diuretics control it
  ascites: {kind: binary, centre: 0.1, scale: 0.4}

privacy: {epsilon: 3}
