# QAVFL, Table 5, cut to fit a CPU: 600 patients at 4 sites, and 12 rounds of the paper's 50. The learning rates are ten
# times the paper's, since there are a thirtieth of its steps.
#   fedward experiment examples/experiments/glaucoma-ablation.yaml --out runs/glaucoma-ablation
title: The encoders of the published glaucoma model
study: glaucoma-paper
synthetic: glaucoma
patients: 600
sites: 4
seeds: [0, 1, 2]
set: {training.rounds: 12, training.learning_rate: 0.001, fusion.training.learning_rate: 0.001, split.test: 0.4,
      alignment.max_patients: 600, alignment.max_samples: 600}
arms:
  full: {}
  ResNet-50: {set: {modalities.images.backbone: timm/resnet50.a1_in1k, modalities.images.dimensions: 2048}}
  BERT: {set: {modalities.notes.encoder: sentence, modalities.notes.backbone: google-bert/bert-base-uncased,
               modalities.notes.dimensions: 768}}
  TF-IDF alone: {set: {modalities.notes.encoder: tfidf}}
  Word2Vec alone: {set: {modalities.notes.encoder: plain_vectors}}
  pooled: {baseline: logistic_regression}
reduced:
  seeds: [0]
  sites: 2
  patients: 40
  set: {training.rounds: 1, training.local_epochs: 1, fusion.training.local_epochs: 1, alignment.max_patients: 60,
        alignment.max_samples: 60, modalities.images.reference: null, modalities.notes.reference: null}
