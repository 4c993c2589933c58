# Whether the deep path earns its place, on a cohort in which the order of visits matters.
#   fedward experiment examples/experiments/order-ms.yaml --out runs/order-ms
title: The deep path against logistic regression
study: ms
synthetic: ms
variant: order
patients: 5000
sites: 10
arms:
  fedward: {}
  linear path alone: {set: {model.deep_weight: 0}}
  pooled logistic regression: {baseline: logistic_regression}
  pooled XGBoost: {baseline: xgboost}
reduced:
  seeds: [0]
  sites: 2
  set: {training.rounds: 1}
  patients: 60
