# `docker compose up`, then open http://localhost:3000. docs/deploy.md is the manual.
#
#     SCENARIO   a preset, or a file in deploy/scenarios/ (demo.toml)
#     CLIENTS    how many devices there are (9)

x-build: &build
  context: .
  args: [PYTHON_IMAGE, TORCH_INDEX]

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: { max-size: 5m, max-file: "2" }

x-joulefl: &joulefl
  <<: *confined
  build: *build
  init: true
  working_dir: /scenarios
  environment: &environment
    OMP_NUM_THREADS: "1"

x-health: &health
  interval: 5s
  timeout: 20s
  start_period: 5m

services:
  # Copies the scenarios and the monitoring's files to volumes, at each `up`.
  settings:
    <<: *joulefl
    user: root
    cap_add: [DAC_OVERRIDE]
    entrypoint: [sh, /usr/local/bin/copy-settings, /deploy, /copies]
    network_mode: none
    volumes:
      - ./deploy:/deploy:ro
      - scenarios:/copies/scenarios
      - prometheus-settings:/copies/prometheus
      - grafana-provisioning:/copies/provisioning
      - grafana-dashboards:/copies/dashboards

  # Makes the authority, the services' certificates and the enrolment token, once.
  provision:
    <<: *joulefl
    entrypoint: [sh, -c]
    command:
      - >-
        test -e /credentials/enrolment/cert.pem ||
        joulefl provision mnist --enrol --host server --host emulator --host localhost --out /credentials
    network_mode: none
    volumes:
      - server-credentials:/credentials/server
      - emulator-credentials:/credentials/emulator
      - enrolment:/credentials/enrolment

  emulator:
    <<: *joulefl
    command:
      - emulator
      - ${SCENARIO:-demo.toml}
      - --set=devices.count=${CLIENTS:-9}
      - --listen=0.0.0.0:8081
      - --credentials=/credentials/emulator
    restart: on-failure:3
    depends_on:
      provision: { condition: service_completed_successfully }
      settings: { condition: service_completed_successfully }
    healthcheck:
      <<: *health
      test: [CMD, joulefl, health, "localhost:8081", --credentials=/credentials/emulator]
    volumes:
      - emulator-credentials:/credentials/emulator:ro
      - scenarios:/scenarios:ro

  server:
    <<: *joulefl
    # The entry point needs root and these rights to become the host's user. The server has none of them.
    user: root
    cap_add: [CHOWN, DAC_OVERRIDE, KILL, SETGID, SETUID]
    entrypoint: [sh, /usr/local/bin/as-host-user, joulefl]
    command:
      - server
      - ${SCENARIO:-demo.toml}
      - --set=devices.count=${CLIENTS:-9}
      - --listen=0.0.0.0:8080
      - --emulator=emulator:8081
      - --metrics=0.0.0.0:9100
      - --linger=5
      - --credentials=/credentials/server
      - --runs=/runs/compose
    environment:
      <<: *environment
      HOME: /home/joulefl
      USER: joulefl
      TINI_KILL_PROCESS_GROUP: "1"
    restart: on-failure:3
    depends_on:
      emulator: { condition: service_healthy }
    healthcheck:
      <<: *health
      test: [CMD, joulefl, health, "localhost:8080", --credentials=/credentials/server]
    volumes:
      - server-credentials:/credentials/server
      - ./deploy/scenarios:/scenarios:ro  # Not the copy: the server follows edits of the targets.
      - ./runs:/runs

  # Each replica makes a key of its own, shows the token, and is given a name.
  client:
    <<: *joulefl
    build:
      <<: *build
      target: client
    command:
      - client
      - --server=server:8080
      - --enrol=/credentials/enrolment
      - --credentials=/credentials/own
    deploy:
      replicas: ${CLIENTS:-9}
    restart: on-failure:3
    depends_on:
      provision: { condition: service_completed_successfully }
      settings: { condition: service_completed_successfully }
    healthcheck:
      <<: *health
      test: [CMD, test, -e, /credentials/own/connected]
    volumes:
      - enrolment:/credentials/enrolment:ro
      - scenarios:/scenarios:ro

  prometheus:
    <<: *confined
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.5}
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.size=1GB
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    depends_on:
      settings: { condition: service_completed_successfully }
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
    volumes:
      - prometheus-settings:/etc/prometheus:ro
      - prometheus:/prometheus

  # Anyone on this machine may look. Nobody can log in, so the default password opens nothing.
  grafana:
    <<: *confined
    image: ${GRAFANA_IMAGE:-grafana/grafana:11.6.14}
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/joulefl.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_LOG_LEVEL: warn
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    depends_on: [prometheus]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
    volumes:
      - grafana-provisioning:/etc/grafana/provisioning:ro
      - grafana-dashboards:/etc/grafana/dashboards:ro

volumes:
  scenarios:
  prometheus-settings:
  grafana-provisioning:
  grafana-dashboards:
  server-credentials:
  emulator-credentials:
  enrolment:
  prometheus:
