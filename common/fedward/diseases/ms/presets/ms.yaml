name: ms
title: Multiple sclerosis progression within 6 months
intended_use: >-
  Research only. Estimates, at a visit of a patient with multiple sclerosis, the risk of a relapse or of confirmed
  disability worsening in the next 6 months. It is not a medical device and must not decide treatment.
event_rate: 0.2
endpoint: progression

# Centres and scales are round values for a clinic's relapsing and secondary progressive patients.
# The expected directions are from the abstracts of published cohorts:
#   relapses                  Tremlett et al., Neurology 2009;73:1616 (later disability)
#   MRI activity and lesions  the CombiRx cohort, Neurol Clin Pract 2022;12:e58 (relapses; for lesions, new activity)
#   no treatment              Kalincik et al., Neurology 2021;96(5) (relapses and disability)
#   the two antibodies        MSBase, BMJ Neurol Open 4(Suppl 1):A10 (fewer relapses on ocrelizumab than on interferon
#                             or fingolimod, and about as few on natalizumab)
features:
  edss: {centre: 3, scale: 2, required: true}
  relapse: {kind: binary, centre: 0.2, scale: 0.5, fill: centre, expect: raises}
  relapses_12m: {centre: 0.4, scale: 0.7, expect: raises, window_mean: false}
  t2_lesion_count: {centre: 15, scale: 0.8, log: true, offset: 1, range: [0, 500], expect: raises, window_mean: false}
  t2_lesion_volume: {centre: 6, scale: 0.9, log: true, offset: 0.5, range: [0, 200], units: {ml: 1, cm3: 1, mm3: 0.001},
                     expect: raises, window_mean: false}
  mri_activity: {kind: binary, centre: 0.2, scale: 0.5, expect: raises}
  age_at_onset: {centre: 31, scale: 10, range: [1, 90], window_mean: false}
  sex: {kind: binary, centre: 0.3, levels: {F: [female, woman, w], M: [male, man]}, window_mean: false}
  disease_duration: {centre: 9, scale: 8, range: [0, 80], fill: years, units: {years: 1, months: 0.08333, days: 0.002738},
                     window_mean: false}
  dmt:
    kind: category
    expect: {none: raises, natalizumab: lowers, ocrelizumab: lowers}
    window_mean: false
    shares: {none: 0.2, interferon: 0.15, glatiramer: 0.1, fumarate: 0.15, fingolimod: 0.1, natalizumab: 0.1,
             ocrelizumab: 0.1, other: 0.1}
    # A level is a class of drugs: fingolimod stands for the S1P modulators, ocrelizumab for the anti-CD20 antibodies.
    levels:
      none: ["no", untreated, no treatment, no dmt, treatment naive]
      interferon: [ifn, ifnb, ifn beta, ifn beta-1a, ifn beta-1b, interferon beta, interferon beta-1a, interferon beta-1b,
                   peginterferon, peginterferon beta-1a, avonex, rebif, betaferon, betaseron, extavia, plegridy]
      glatiramer: [ga, glatiramer acetate, copaxone, glatopa, brabio]
      fumarate: [dmf, dimethyl fumarate, diroximel fumarate, monomethyl fumarate, tecfidera, vumerity, bafiertam]
      fingolimod: [s1p, gilenya, tascenso, siponimod, mayzent, ozanimod, zeposia, ponesimod, ponvory]
      natalizumab: [ntz, tysabri, tyruko]
      ocrelizumab: [anti-cd20, ocrevus, ofatumumab, kesimpta, ublituximab, briumvi, rituximab, mabthera, rituxan]
      other: [teriflunomide, aubagio, cladribine, mavenclad, alemtuzumab, lemtrada, daclizumab, zinbryta, mitoxantrone,
              novantrone, azathioprine, cyclophosphamide, methotrexate, mycophenolate, hsct, ahsct]
  days_since_visit: {derive: interval, centre: 180, scale: 0.7, log: true, window_mean: false}
  edss_change: {derive: change, of: edss, centre: 0, scale: 0.7, window_mean: false}

# With weak inputs, the level of the risks gains more from this part of the budget than their order would.
privacy: {epsilon: 3, calibration_share: 0.2}
# A stronger attack hides weak effects, which large studies could otherwise learn.
training: {pgd: {steps: 2}}
