# An overlay for docker-compose.yml: the CUDA build of torch, and a GPU for the three sites that hold photographs.
# The other sites see no GPU, so CPU and GPU sites train together.

x-cuda: &cuda
  image: fedward:cuda

x-gpu: &gpu
  <<: *cuda
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

services:
  setup:
    <<: *cuda
    build:
      args: {TORCH_INDEX: ""}
  server: *cuda
  site-01: *cuda
  site-02: *cuda
  site-03: *cuda
  site-04: *gpu
  site-05: *gpu
  site-06: *gpu
  site-07: *cuda
  site-08: *cuda
  site-09: *cuda
  site-10: *cuda
  results: *cuda
