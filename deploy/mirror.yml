# An overlay for docker-compose.yml, for a network that reaches only a package mirror. See docs/docker.md.

services:
  setup:
    build:
      network: host
      secrets: [pip, authorities]
      args:
        BASE:
        TORCH_INDEX:
    network_mode: host
    secrets: [authorities]
    environment:
      SSL_CERT_FILE: /run/secrets/authorities
      HF_ENDPOINT:
      HF_HUB_DISABLE_XET:
      HF_HUB_DOWNLOAD_TIMEOUT:
      HF_HUB_ETAG_TIMEOUT:

secrets:
  pip: {file: "${PIP_CONFIG_FILE:-/dev/null}"}
  authorities: {file: "${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}"}
