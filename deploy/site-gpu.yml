# An overlay for site.yml: the CUDA build of torch, and one GPU.

services:
  site:
    image: fedward:cuda
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
