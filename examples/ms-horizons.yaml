# The ms study at two and five years: the time to EDSS worsening that is confirmed after six months.
extends: ms
name: ms-horizons
title: Confirmed disability worsening in multiple sclerosis within 2 and 5 years
intended_use: >-
  Research only. Estimates, at a visit of a patient with multiple sclerosis, the risk of confirmed disability worsening
  in the next 2 and 5 years. It is not a medical device and must not decide treatment.
endpoint: {rule: edss, horizons: [730, 1825], confirm_days: 180}
event_rate: 0.3
