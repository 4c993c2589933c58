# Optic disc photographs of ACRIMA (Diaz-Pinto et al., BioMedical Engineering OnLine, 2019), at sites that each have
# their own photographs and labels. Make the data folder with prepare_acrima.py. It has no patient ids, so the promise
# here is for each photograph.
name: acrima-sites
kind: horizontal
title: Glaucoma from optic disc photographs
event_rate: 0.55

privacy: {epsilon: 3, unit: image}

modalities:
  images:
    kind: image
    backbone: timm/vit_small_patch14_dinov2.lvd142m # DINOv2 (Oquab et al., 2023)
    dimensions: 384
    # Drawn discs are unlike real ones, so every component is kept.
    reference: synthetic:glaucoma
    whitening: 1
