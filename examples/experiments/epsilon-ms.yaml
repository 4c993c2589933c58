# AUROC against epsilon, with each site's own noise and with shared noise.
#   fedward experiment examples/experiments/epsilon-ms.yaml --out runs/epsilon-ms
title: What privacy costs an MS study
study: ms
synthetic: ms
sites: 10
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
arms:
  local: {grid: {privacy.epsilon: [3, 0.5, 1, 8]}}
  shared: {set: {privacy.noise: shared}, grid: {privacy.epsilon: [0.5, 1, 3, 8]}}
  pooled logistic regression: {baseline: logistic_regression}
  pooled random forest: {baseline: random_forest}
  pooled XGBoost: {baseline: xgboost}
  one site alone: {baseline: logistic_regression, train_on: each_site}
reduced:
  seeds: [0]
  sites: 2
  set: {training.rounds: 1}
  patients: 60
