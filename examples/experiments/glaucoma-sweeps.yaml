# QAVFL, Figure 5 and the grid of its two lambdas. The preset's values are the first arm.
title: Glaucoma sensitivity to each setting
study: glaucoma-paper
synthetic: glaucoma
arms:
  full: {}
  feature width: {grid: {fusion.feature_width: [32, 64, 256]}}
  lambdas: {grid: {fusion.kl_weight: [0.1, 0.01, 0.001], fusion.sparsity_weight: [0.1, 0.01, 0.001]}}
reduced:
  seeds: [0]
  sites: 2
  patients: 40
  set: {training.rounds: 1, training.local_epochs: 1, fusion.training.local_epochs: 1, alignment.max_patients: 60,
        alignment.max_samples: 60, modalities.images.reference: null, modalities.notes.reference: null}
