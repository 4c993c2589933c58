# Survival after breast cancer in six regions (TCGA; Liu et al., Cell 2018; as prepared in FLamby), one row a patient.
# Make the table with prepare_tcga_brca.py, then:
#   fedward simulate examples/tcga_brca.yaml --data brca.csv --site-column region --out runs/tcga_brca
name: tcga_brca
title: Death after a diagnosis of breast cancer
intended_use: Research only. An example of time to event.
event_rate: 0.35

time_axis: none
endpoint: {time: days, status: died, horizons: [730, 1825, 3650], event_name: death}

# `other` stands for the levels that FLamby's table leaves out. Shares are rounded from its training patients, which
# are public; a real study takes them from the literature or from `describe`.
features:
  age: {centre: 60, scale: 13, range: [18, 110], expect: raises}
  stage:
    kind: category
    scale: 0.5
    levels: [IA, IIA, IIB, IIIA, IIIC, other]
    shares: {IA: 0.1, IIA: 0.3, IIB: 0.25, IIIA: 0.15, IIIC: 0.05, other: 0.15}
    expect: {IA: lowers, IIA: lowers, IIIA: raises, IIIC: raises}
  tumour:
    kind: category
    scale: 0.5
    levels: [T1c, T2, T3, other]
    shares: {T1c: 0.2, T2: 0.6, T3: 0.1, other: 0.1}
    expect: {T1c: lowers, T3: raises}
  nodes:
    kind: category
    scale: 0.5
    levels: [N0 (i-), N1, N1a, N2, N2a, other]
    shares: {N0 (i-): 0.15, N1: 0.1, N1a: 0.15, N2: 0.05, N2a: 0.05, other: 0.5}
    expect: {N0 (i-): lowers, N2: raises, N2a: raises}
  metastasis_not_assessed: {kind: binary, centre: 0.15, scale: 0.5}
  edition: {kind: category, scale: 0.5, levels: [5th, 6th, 7th, other], shares: {5th: 0.05, 6th: 0.4, 7th: 0.4, other: 0.15}}
  morphology: {kind: category, scale: 0.5, levels: [8500/3, 8520/3, other], shares: {8500/3: 0.7, 8520/3: 0.2, other: 0.1}}
  prior_malignancy: {kind: binary, centre: 0.05, scale: 0.5, expect: raises}
  treated:
    kind: category
    scale: 0.5
    levels: ["yes", not reported, other]
    shares: {"yes": 0.8, not reported: 0.1, other: 0.1}
    expect: {"yes": lowers}
  race:
    kind: category
    scale: 0.5
    levels: [white, black or african american, asian, not reported, other]
    shares: {white: 0.7, black or african american: 0.15, asian: 0.05, not reported: 0.1}
  ethnicity:
    kind: category
    scale: 0.5
    levels: [not hispanic or latino, not reported, other]
    shares: {not hispanic or latino: 0.8, not reported: 0.15, other: 0.05}

privacy: {epsilon: 3}
