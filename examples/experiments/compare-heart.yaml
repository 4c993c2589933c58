# The default method beside pooled models and each of the four hospitals alone. Make the table with prepare_heart.py.
#   fedward experiment examples/experiments/compare-heart.yaml --data heart.csv --out runs/compare-heart
title: What a hospital gains by joining, on the heart disease data
study: ../heart.yaml
site_column: site
arms:
  fedward: {}
  without privacy: {set: {privacy.epsilon: null}}
  pooled logistic regression: {baseline: logistic_regression}
  pooled XGBoost: {baseline: xgboost}
  one site alone: {baseline: logistic_regression, train_on: each_site}
reduced:
  seeds: [0]
  set: {training.rounds: 1}
