# The default method beside baselines and a shortened form of the paper's recipe, on the same patients and labels.
#   fedward experiment examples/experiments/compare-pbcseq.yaml --data pbcseq.csv --out runs/compare-pbcseq
title: What a hospital gains by joining, on pbcseq
study: ../pbcseq.yaml
sites: 5
arms:
  fedward: {}
  epsilon 1: {set: {privacy.epsilon: 1}}
  epsilon 1, shared noise: {set: {privacy.epsilon: 1, privacy.noise: shared}}
  paper's recipe, shortened:
    recipe: ms-paper
    set: {training.rounds: 5, training.local_epochs: 1, augmentation.epochs: 1}
  pooled logistic regression: {baseline: logistic_regression}
  pooled random forest: {baseline: random_forest}
  pooled XGBoost: {baseline: xgboost}
  one site alone: {baseline: logistic_regression, train_on: each_site}
reduced:
  seeds: [0]
  sites: 2
  set: {training.rounds: 1, model.width: 8, model.heads: 2, model.feed_forward: 8}
