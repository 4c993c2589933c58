# Optic disc photographs of ACRIMA (Diaz-Pinto et al., BioMedical Engineering OnLine, 2019), held at three sites.
# Make the data folder with prepare_acrima.py. It has no patient ids, so the promise here is for each photograph.
name: acrima
kind: vertical
title: Glaucoma from optic disc photographs
event_rate: 0.55

privacy: {epsilon: 3, unit: image, samples_per_patient: 1}
alignment: {max_patients: 1000, max_samples: 1000}

modalities:
  images:
    kind: image
    backbone: timm/vit_small_patch14_dinov2.lvd142m # DINOv2 (Oquab et al., 2023)
    dimensions: 384
    # Drawn discs are unlike real ones, so every component is kept.
    reference: synthetic:glaucoma
    whitening: 1

sites:
  - holds: [images, labels]
  - holds: [images]
  - holds: [images]
