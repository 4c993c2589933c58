# The coordinator's server on a real host. docs/docker.md lists the settings.

name: fedward-server

services:
  server:
    image: ${FEDWARD_IMAGE:-fedward:latest}
    pull_policy: never
    command: fedward-server run --dir server ${STUDY:?name the enrolled study} --listen 0.0.0.0:9443
    restart: on-failure:5
    user: ${FEDWARD_USER:?give the uid:gid that owns FEDWARD_HOME}
    ports: ["${PORT:-9443}:9443"]
    environment: {XDG_CACHE_HOME: /work/cache, XDG_STATE_HOME: /work/state}
    volumes:
      - type: bind
        source: ${FEDWARD_HOME:?name the folder that holds server/}
        target: /work
        bind: {create_host_path: false}
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    healthcheck:
      test: find server/status.json -mmin -1 | grep -q .
      start_period: 3m
