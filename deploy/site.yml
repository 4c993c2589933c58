# One hospital on a real host. It opens no port, and can only read its data. docs/docker.md lists the settings.

name: fedward-site

services:
  site:
    image: ${FEDWARD_IMAGE:-fedward:latest}
    pull_policy: never
    command: fedward-client run --dir site --stay
    restart: unless-stopped
    user: ${FEDWARD_USER:?give the uid:gid that owns FEDWARD_HOME}
    environment:
      - https_proxy
      - no_proxy
      - FEDWARD_DEVICE
      - OMP_NUM_THREADS${THREADS:+=}${THREADS:-}
    volumes:
      - type: bind
        source: ${FEDWARD_HOME:?name the folder that holds site/}
        target: /work
        bind: {create_host_path: false}
      - type: bind
        source: ${FEDWARD_DATA:?name the folder of the data}
        target: /data
        read_only: true
        bind: {create_host_path: false}
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    healthcheck:
      test: find site/alive -mmin -1 | grep -q .
      start_period: 3m
