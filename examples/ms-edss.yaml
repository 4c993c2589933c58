# The ms study for registries that record no relapses: only confirmed EDSS worsening is an event.
extends: ms
name: ms-edss
title: Confirmed disability worsening in multiple sclerosis within 6 months
intended_use: >-
  Research only. Estimates, at a visit of a patient with multiple sclerosis, the risk of confirmed disability worsening
  in the next 6 months. It is not a medical device and must not decide treatment.
endpoint: edss
event_rate: 0.08
