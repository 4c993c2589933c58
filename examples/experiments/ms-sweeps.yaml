# NeuroFATE MS, Tables 6 and 9 to 15. The paper's own value of each setting is the first arm.
title: MS sensitivity to each setting
study: ms-paper
synthetic: ms
sites: 10
arms:
  full: {}
  sigma: {grid: {privacy.sigma: [0.3, 0.8, 1.0, 1.5, 2.0]}}
  Dirichlet alpha: {grid: {alpha: [0.1, 1.0, 5.0]}}
  window: {grid: {window: [6, 8, 10, 14, 16]}}
  stride: {grid: {model.stride: [2, 3, 6]}}
  tau: {grid: {augmentation.tau: [0.5, 1.5, 2.0, null]}}
  FedProx mu: {grid: {training.proximal_mu: [0.001, 0.01, 0.1, 1.0]}}
  participation: {grid: {federation.participation: [0.3, 0.5, 0.7]}}
reduced:
  seeds: [0]
  sites: 2
  patients: 60
  set: {training.rounds: 1, model.width: 8, model.heads: 2, model.feed_forward: 8, training.local_epochs: 1,
        augmentation.epochs: 1, augmentation.critic_steps: 1, training.pgd.steps: 1}
