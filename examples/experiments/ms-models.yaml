# NeuroFATE MS, Tables 4, 5, 7, 8, 16 and 19.
title: MS models and ablations
study: ms-paper
synthetic: ms
sites: 10
arms:
  full: {}
  logistic regression: {baseline: logistic_regression}
  random forest: {baseline: random_forest}
  XGBoost: {baseline: xgboost}
  one site alone: {baseline: logistic_regression, train_on: each_site}
  LSTM only: {set: {model.streams: lstm}}
  Transformer only: {set: {model.streams: transformer}}
  concatenation: {set: {model.join: concatenation}}
  no PGD: {set: {training.pgd.steps: 0}}
  no augmentation: {set: {augmentation.method: none}}
  no noise: {set: {privacy.epsilon: null}}
  no augmentation or noise: {set: {augmentation.method: none, privacy.epsilon: null}}
reduced:
  seeds: [0]
  sites: 2
  patients: 60
  set: {training.rounds: 1, model.width: 8, model.heads: 2, model.feed_forward: 8, training.local_epochs: 1,
        augmentation.epochs: 1, augmentation.critic_steps: 1, training.pgd.steps: 1}
