# docker compose up                         train the demo once, then serve it on 127.0.0.1:8080
# docker compose --profile torchserve up    also TorchServe, on 8180
# docker compose --profile gpu up           also the built-in server on a GPU, on 8280
# docker compose --profile torchserve-gpu up    also TorchServe on a GPU, on 8380
# docker compose --profile monitoring up    also Prometheus on 9090, and Grafana on 3000
# docker compose run --rm score             score the files in ./input
name: convserve

x-after-training: &after-training
  depends_on:
    train:
      condition: service_completed_successfully

x-server: &server
  <<: *after-training
  environment:
    CONVSERVE_API_KEY: ${CONVSERVE_API_KEY:-}
    CONVSERVE_MANAGEMENT_KEY: ${CONVSERVE_MANAGEMENT_KEY:-}
    # Safe only because the ports below are published on loopback. A key that is set is still required.
    CONVSERVE_NO_AUTH: "true"
  volumes: ["store:/work/model_store"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 30s
  logging:
    driver: local
  healthcheck:
    test: [CMD, python3, -m, convserve.server.healthcheck]
    interval: 10s
    start_period: 60s

x-torchserve: &torchserve
  command: [torchserve]
  healthcheck:
    test: [CMD, python3, -m, convserve.server.healthcheck, /ping]
    interval: 10s
    start_period: 120s

x-monitor: &monitor
  profiles: [monitoring]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-gpu: &gpu
  build: { context: ., target: cuda }
  deploy:
    resources:
      reservations:
        devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

services:
  train:
    build: { context: ., target: trainer }
    volumes: ["store:/work/model_store", "runs:/work/runs"]

  serve:
    <<: *server
    build: { context: ., target: serve }
    ports: ["127.0.0.1:8080-8082:8080-8082"]

  torchserve:
    <<: [*torchserve, *server]
    profiles: [torchserve]
    build: { context: ., target: torchserve }
    ports: ["127.0.0.1:8180:8080", "127.0.0.1:8182:8082"]

  serve-gpu:
    <<: [*gpu, *server]
    profiles: [gpu]
    ports: ["127.0.0.1:8280-8282:8080-8082"]

  torchserve-gpu:
    <<: [*gpu, *torchserve, *server]
    profiles: [torchserve-gpu]
    ports: ["127.0.0.1:8380:8080", "127.0.0.1:8382:8082"]

  score:
    <<: *after-training
    profiles: [score]
    build: { context: ., target: serve }
    command: [predict, "${MODEL:-digits}", /input]
    volumes: ["store:/work/model_store:ro", "${INPUT:-./input}:/input:ro"]
    healthcheck: { disable: true }

  prometheus:
    <<: *monitor
    image: prom/prometheus:v3.5.0
    environment:
      CONVSERVE_API_KEY: ${CONVSERVE_API_KEY:-}
    # The server shows a model's labels only to those who have its key, and Prometheus reads a key only from a file.
    entrypoint: [sh, -c]
    command:
      - >-
        printf %s "$$CONVSERVE_API_KEY" > /tmp/api-key &&
        exec prometheus --config.file=/etc/monitoring/prometheus.yml --storage.tsdb.path=/prometheus
    volumes: ["./deploy/monitoring:/etc/monitoring:ro", "metrics:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    <<: *monitor
    image: grafana/grafana:12.1.0
    environment:
      # Anyone on this machine may look, and there is no account.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/monitoring/dashboard.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    volumes:
      - ./deploy/monitoring:/etc/monitoring:ro
      - ./deploy/monitoring/grafana-source.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  store:
  runs:
  metrics:
