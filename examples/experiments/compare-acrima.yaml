# The default method with and without privacy, and with the default backbone, beside baselines on the same photographs.
#   fedward experiment examples/experiments/compare-acrima.yaml --data data/acrima --out runs/compare-acrima
title: What a clinic gains by joining, on ACRIMA
study: ../acrima.yaml
arms:
  fedward: {}
  without privacy: {set: {privacy.epsilon: null}}
  ResNet-18: {set: {modalities.images.backbone: timm/resnet18.a1_in1k, modalities.images.dimensions: 512}}
  pooled logistic regression: {baseline: logistic_regression}
  one site alone: {baseline: logistic_regression, train_on: each_site}
reduced:
  seeds: [0]
  set: {training.rounds: 1}
