# The default method beside pooled models and each of the six regions alone. Make the table with prepare_tcga_brca.py.
#   fedward experiment examples/experiments/compare-tcga_brca.yaml --data brca.csv --out runs/compare-tcga_brca
title: What a region gains by joining, on TCGA-BRCA
study: ../tcga_brca.yaml
site_column: region
arms:
  fedward: {}
  without privacy: {set: {privacy.epsilon: null}}
  pooled hazard model: {baseline: logistic_regression}
  pooled XGBoost: {baseline: xgboost}
  one site alone: {baseline: logistic_regression, train_on: each_site}
reduced:
  seeds: [0]
  set: {training.rounds: 1}
