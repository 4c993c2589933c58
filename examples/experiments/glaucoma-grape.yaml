# The recipe of QAVFL on GRAPE, beside baselines. Make the folder with prepare_grape.py.
#   fedward experiment examples/experiments/glaucoma-grape.yaml --data data/grape --out runs/glaucoma-grape
title: The published glaucoma recipe on GRAPE
study: ../grape.yaml
seeds: [0, 1, 2]
set: {split.test: 0.2, alignment.max_patients: 150, alignment.max_samples: 300}
arms:
  paper's recipe: {recipe: glaucoma-paper, set: {threshold: 0.5, modalities.pressure.window: 3}}
  one modality: {baseline: logistic_regression, train_on: each_modality}
  pooled: {baseline: logistic_regression}
  early fusion: {baseline: mlp}
reduced:
  seeds: [0]
  set: {training.rounds: 1}
