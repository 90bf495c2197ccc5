# One of each server, for a trial on one machine. docs/deployment.md says how to start it.
name: fairlane

x-fairlane: &fairlane
  build: { context: .., dockerfile: docker/Dockerfile }
  environment: &environment
    FAIRLANE_CONFIG: /etc/fairlane/fairlane.toml
  volumes: [config:/etc/fairlane]

x-service: &service
  <<: *fairlane
  restart: unless-stopped
  stop_grace_period: 30s
  depends_on:
    init: { condition: service_completed_successfully }
    redis: { condition: service_healthy }
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import urllib.request as r; r.urlopen("http://127.0.0.1:7480/healthz", timeout=5)
    <<: &pace { interval: 10s, timeout: 10s, start_period: 90s }

x-foundationdb: &foundationdb
  image: &foundationdb-image foundationdb/foundationdb:7.3.63
  restart: unless-stopped
  healthcheck:
    test: [CMD, fdbcli, --no-status, --timeout, "5", --exec, get probe]
    <<: *pace

services:
  kafka:
    image: apache/kafka:4.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    volumes: [kafka:/var/lib/kafka/data]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://:19092,HOST://:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      <<: *pace

  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --save, ""]
    ports: ["127.0.0.1:6379:6379"]
    healthcheck:
      test: [CMD, redis-cli, ping]
      <<: *pace

  # A client must reach a server at the very address and port that the server announces. So each
  # has a fixed address, which its cluster file repeats, and neither publishes a port.
  fdb-free:
    <<: *foundationdb
    environment: { FDB_CLUSTER_FILE_CONTENTS: "free:compose@172.28.74.10:4500" }
    networks: { default: { ipv4_address: 172.28.74.10 } }
    volumes: [fdb-free:/var/fdb/data]

  fdb-pro:
    <<: *foundationdb
    environment: { FDB_CLUSTER_FILE_CONTENTS: "pro:compose@172.28.74.11:4500" }
    networks: { default: { ipv4_address: 172.28.74.11 } }
    volumes: [fdb-pro:/var/fdb/data]

  # The official image starts a server but creates no database. This also copies the configuration
  # to a volume, since a client rewrites its cluster file when the coordinators change.
  fdb-init:
    image: *foundationdb-image
    depends_on: [fdb-free, fdb-pro]
    volumes: [./config:/config:ro, config:/etc/fairlane]
    working_dir: /etc/fairlane
    entrypoint:
      - sh
      - -ec
      - |
        cp /config/*.toml .
        for file in /config/*.cluster; do [ -e "$${file##*/}" ] || cp "$$file" .; done
        chown -R 10001 .
        for file in *.cluster; do
          fdbcli -C "$$file" --no-status --timeout 60 --exec 'configure new single ssd' 2>&1 |
            grep -E 'Database created|already exists'
        done

  init:
    <<: *fairlane
    command: [init]
    depends_on:
      kafka: { condition: service_healthy }
      fdb-init: { condition: service_completed_successfully }
      fdb-free: { condition: service_healthy }
      fdb-pro: { condition: service_healthy }

  process-free:
    <<: *service
    command: [process, --database, free, --metrics, "0.0.0.0:7480"]

  process-pro:
    <<: *service
    command: [process, --database, pro, --metrics, "0.0.0.0:7480"]

  # The dequeue, metadata and admin roles share the one address that clients are given.
  serve:
    <<: *service
    entrypoint: [tini, --, sh, /serve.sh]
    command: [--listen, "0.0.0.0:7480"]
    ports: ["127.0.0.1:7480:7480"]
    volumes: [config:/etc/fairlane, ./serve.sh:/serve.sh:ro]
    environment:
      <<: *environment
      PUBLISH_TOKEN: ${PUBLISH_TOKEN:?make docker/.env as docs/deployment.md shows}
      EXECUTE_TOKEN: ${EXECUTE_TOKEN:?make docker/.env as docs/deployment.md shows}
      ADMIN_TOKEN: ${ADMIN_TOKEN:?make docker/.env as docs/deployment.md shows}
      FAIRLANE_TOKEN: ${ADMIN_TOKEN:-} # for `docker compose exec serve fairlane ...`

networks:
  default:
    ipam:
      config: [{ subnet: 172.28.74.0/24, ip_range: 172.28.74.128/25 }]

volumes:
  config:
  kafka:
  fdb-free:
  fdb-pro:
