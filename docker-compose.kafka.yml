# One Apache Kafka broker for development:
#
#   docker compose -f docker-compose.kafka.yml up --wait
#
# It is localhost:9092 from this machine, and kafka:19092 from other compose services.
#
# With the example's worker and the console, at http://localhost:8080:
#
#   export DLQ_CONSOLE_TOKEN=$(openssl rand -hex 32)    # to sign in with
#   docker compose -f docker-compose.kafka.yml --profile example up --build
x-example: &example
  profiles: [example]
  build: .
  configs:
    - source: dlq
      target: /app/dlq.toml
  cap_drop: [ALL]

configs:
  dlq:
    content: |
      app = "billing"
      release = "1.0.0"

      [kafka]
      "bootstrap.servers" = "kafka:19092"

      [topics.orders]
      handler = "billing:charge"
      retry = ["500ms", "1s", "2s"]
      fatal = ["json.JSONDecodeError"]

services:
  kafka:
    image: apache/kafka:4.4.0
    ports:
      - "127.0.0.1:9092:9092"
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_LISTENERS: CLIENT://:9092,INTERNAL://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: CLIENT://127.0.0.1:9092,INTERNAL://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: CLIENT:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      # Short timeouts, as in devtools/broker_settings.py.
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: 2
      KAFKA_TRANSACTION_STATE_LOG_NUM_PARTITIONS: 2
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_GROUP_MIN_SESSION_TIMEOUT_MS: 1000
      KAFKA_GROUP_CONSUMER_MIN_SESSION_TIMEOUT_MS: 1000
      KAFKA_GROUP_CONSUMER_SESSION_TIMEOUT_MS: 6000
      KAFKA_GROUP_CONSUMER_MIN_HEARTBEAT_INTERVAL_MS: 100
      KAFKA_GROUP_CONSUMER_HEARTBEAT_INTERVAL_MS: 500
      KAFKA_GROUP_CONSUMER_ASSIGNMENT_INTERVAL_MS: 0
      KAFKA_GROUP_CONSUMER_ASSIGNOR_OFFLOAD_ENABLE: "false"
      KAFKA_TRANSACTION_ABORT_TIMED_OUT_TRANSACTION_CLEANUP_INTERVAL_MS: 1000
      KAFKA_LOG_CLEANER_BACKOFF_MS: 1000
    healthcheck:
      test: ["CMD", "/opt/kafka/bin/kafka-topics.sh", "--bootstrap-server", "localhost:19092", "--list"]
      interval: 10s
      timeout: 15s
      start_period: 30s
      retries: 6

  traffic:
    <<: *example
    entrypoint: ["python", "traffic.py", "kafka:19092"]
    depends_on:
      kafka: { condition: service_healthy }

  worker:
    <<: *example
    ports:
      - "127.0.0.1:6066:6066"
    stop_grace_period: 60s
    healthcheck:
      test: ["CMD", "python", "-c", "import urllib.request as web; web.urlopen('http://127.0.0.1:6066/readyz')"]
      interval: 5s
      start_period: 60s
    depends_on:
      traffic: { condition: service_completed_successfully }

  console:
    <<: *example
    command: ["console", "--host", "0.0.0.0"]
    environment:
      - DLQ_CONSOLE_TOKEN # from your shell; without it the console refuses to start
    ports:
      - "127.0.0.1:8080:8080"
    depends_on:
      worker: { condition: service_healthy }
