# NeuroFATE MS, Table 8, cut to fit a CPU: 5 rounds of the paper's 100, and no augmentation.
# About as many windows train as in the paper. The rest are of other patients, so that the test can show a difference.
#   fedward experiment examples/experiments/ms-ablation.yaml --out runs/ms-ablation
title: The parts of the published MS model
study: ms-paper
synthetic: ms
patients: 1200
sites: 10
seeds: [0, 1, 2]
set: {training.rounds: 5, augmentation.method: none, split.by: patient, split.validation: 0.05, split.test: 0.65}
arms:
  full: {}
  no Transformer: {set: {model.streams: lstm}}
  no LSTM: {set: {model.streams: transformer}}
  no PGD: {set: {training.pgd.steps: 0}}
  logistic regression: {baseline: logistic_regression}
  XGBoost: {baseline: xgboost}
reduced:
  seeds: [0]
  sites: 2
  patients: 100
  set: {training.rounds: 1, model.width: 8, model.heads: 2, model.feed_forward: 8, training.local_epochs: 1,
        training.pgd.steps: 1}
