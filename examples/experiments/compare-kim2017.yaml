# The default method beside baselines and a shortened form of the paper's recipe, on the same patients and labels.
#   fedward experiment examples/experiments/compare-kim2017.yaml --data data/kim2017 --out runs/compare-kim2017
title: What a clinic gains by joining, on kim2017
study: ../kim2017.yaml
set: {alignment.max_patients: 500, alignment.max_samples: 500}
arms:
  fedward: {}
  fedward, epsilon 3: {set: {privacy.epsilon: 3}}
  paper's recipe, shortened: {recipe: glaucoma-paper, set: {training.rounds: 10}}
  pooled logistic regression: {baseline: logistic_regression}
  pooled early fusion: {baseline: mlp}
  one silo alone: {baseline: logistic_regression, train_on: each_modality}
reduced:
  seeds: [0]
  set: {training.rounds: 1}
