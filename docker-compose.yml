# A server and ten hospitals train on synthetic data. ROUNDS, STUDY and PATIENTS are optional: see docs/docker.md.

x-confined: &confined
  image: ${FEDWARD_IMAGE:-fedward:latest}
  pull_policy: never
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-enrolled: &enrolled
  setup: {condition: service_completed_successfully}

x-site: &site
  <<: *confined
  depends_on: *enrolled
  command: fedward-client run --dir .
  attach: false  # `docker compose logs site-01` shows a site's log
  environment: {no_grpc_proxy: server, OMP_NUM_THREADS: 1}  # ten sites share this machine
  healthcheck:
    test: find alive -mmin -1 | grep -q .
    interval: 10s
    start_period: 3m

services:
  # Makes a new cohort, deals it to the sites and enrols them. Only it can reach the internet, for the backbones.
  setup:
    <<: *confined
    pull_policy: build
    build: {context: ., dockerfile: deploy/Dockerfile}
    command: python -m fedward_deploy.compose setup /demo server
    environment:
      STUDY: ${STUDY:-}
      ROUNDS: ${ROUNDS:-}
      PATIENTS: ${PATIENTS:-}
      XDG_CACHE_HOME: /cache
    volumes:
      - cache:/cache
      - server:/demo/server
      - site-01:/demo/site-01
      - site-02:/demo/site-02
      - site-03:/demo/site-03
      - site-04:/demo/site-04
      - site-05:/demo/site-05
      - site-06:/demo/site-06
      - site-07:/demo/site-07
      - site-08:/demo/site-08
      - site-09:/demo/site-09
      - site-10:/demo/site-10

  server:
    <<: *confined
    depends_on: *enrolled
    working_dir: /demo/server
    command: python -m fedward_deploy.compose serve .
    volumes: ["server:/demo/server"]
    networks: [site-01, site-02, site-03, site-04, site-05, site-06, site-07, site-08, site-09, site-10]
    healthcheck:
      test: find */status.json -mmin -1 | grep -q .
      interval: 20s
      start_period: 3m

  # Each site has its own volume, and a closed network that it shares with the server alone.
  site-01: {<<: *site, working_dir: /demo/site-01, volumes: ["site-01:/demo/site-01"], networks: [site-01]}
  site-02: {<<: *site, working_dir: /demo/site-02, volumes: ["site-02:/demo/site-02"], networks: [site-02]}
  site-03: {<<: *site, working_dir: /demo/site-03, volumes: ["site-03:/demo/site-03"], networks: [site-03]}
  site-04: {<<: *site, working_dir: /demo/site-04, volumes: ["site-04:/demo/site-04"], networks: [site-04]}
  site-05: {<<: *site, working_dir: /demo/site-05, volumes: ["site-05:/demo/site-05"], networks: [site-05]}
  site-06: {<<: *site, working_dir: /demo/site-06, volumes: ["site-06:/demo/site-06"], networks: [site-06]}
  site-07: {<<: *site, working_dir: /demo/site-07, volumes: ["site-07:/demo/site-07"], networks: [site-07]}
  site-08: {<<: *site, working_dir: /demo/site-08, volumes: ["site-08:/demo/site-08"], networks: [site-08]}
  site-09: {<<: *site, working_dir: /demo/site-09, volumes: ["site-09:/demo/site-09"], networks: [site-09]}
  site-10: {<<: *site, working_dir: /demo/site-10, volumes: ["site-10:/demo/site-10"], networks: [site-10]}

  # Copies the results to ./runs. It starts as root only to become the owner of this file, whoever that is.
  results:
    <<: *confined
    depends_on:
      server: {condition: service_completed_successfully}
    user: root
    cap_add: [CHOWN, SETUID, SETGID]
    network_mode: none
    command: python -m fedward_deploy.compose publish /demo/server /runs /owner
    volumes: ["server:/demo/server:ro", "./runs:/runs", "./docker-compose.yml:/owner:ro"]

volumes:
  cache:
  server:
  site-01:
  site-02:
  site-03:
  site-04:
  site-05:
  site-06:
  site-07:
  site-08:
  site-09:
  site-10:

networks:
  site-01: {internal: true}
  site-02: {internal: true}
  site-03: {internal: true}
  site-04: {internal: true}
  site-05: {internal: true}
  site-06: {internal: true}
  site-07: {internal: true}
  site-08: {internal: true}
  site-09: {internal: true}
  site-10: {internal: true}
