# QAVFL, Tables 5, 8, 9 and 10.
title: Glaucoma models and encoders
study: glaucoma-paper
synthetic: glaucoma
arms:
  full: {}
  one modality: {baseline: logistic_regression, train_on: each_modality}
  one site alone: {baseline: logistic_regression, train_on: each_site}
  pooled: {baseline: logistic_regression}
  early fusion: {baseline: mlp}
  ResNet-50: {set: {modalities.images.backbone: timm/resnet50.a1_in1k, modalities.images.dimensions: 2048}}
  BERT: {set: {modalities.notes.encoder: sentence, modalities.notes.backbone: google-bert/bert-base-uncased,
               modalities.notes.dimensions: 768}}
  TF-IDF alone: {set: {modalities.notes.encoder: tfidf}}
  Word2Vec alone: {set: {modalities.notes.encoder: plain_vectors}}
reduced:
  seeds: [0]
  sites: 2
  patients: 40
  set: {training.rounds: 1, training.local_epochs: 1, fusion.training.local_epochs: 1, alignment.max_patients: 60,
        alignment.max_samples: 60, modalities.images.reference: null, modalities.notes.reference: null}
