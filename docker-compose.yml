# docs/production.md describes this file. Secrets go in .env, and other OPFORGE_* settings in settings.env.
# So do OPFORGE_BLOB_URL and the AWS_* variables of an object store: see docs/object-storage.md.
name: opforge

x-connections: &connections
  OPFORGE_DATABASE_URL: postgresql://opforge@postgres:5432/opforge
  PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
  OPFORGE_BROKER_URL: redis://:${REDIS_PASSWORD:?set it in .env, to letters and digits}@redis:6379/0

x-opforge: &opforge
  build: .
  environment: *connections
  env_file:
    - path: settings.env
      required: false
  networks: [backend]
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  # Longer than OPFORGE_DRAIN_SECONDS.
  stop_grace_period: 45s
  depends_on:
    migrate:
      condition: service_completed_successfully
    redis:
      condition: service_healthy

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: opforge
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    networks: [backend]
    shm_size: 256m
    restart: unless-stopped
    healthcheck:
      # By TCP, as the server that sets up a new database answers only on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, opforge]
      interval: 5s
      retries: 12

  redis:
    image: redis:7
    command: [redis-server, --port, "6379", --appendonly, "yes", --requirepass, "${REDIS_PASSWORD:?set it in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    volumes: ["redis:/data"]
    networks: [backend]
    restart: unless-stopped
    healthcheck:
      test: [CMD-SHELL, redis-cli -p 6379 ping | grep -q PONG]
      interval: 5s
      retries: 12

  migrate:
    <<: *opforge
    command: [opforge, migrate]
    restart: "no"
    depends_on:
      postgres:
        condition: service_healthy

  api:
    <<: *opforge
    command: [opforge, serve, --host, 0.0.0.0, --port, "8000", --workers, "0"]
    environment:
      <<: *connections
      OPFORGE_ADMIN_TOKEN: ${OPFORGE_ADMIN_TOKEN:?set it in .env, to 20 characters or more}
    ports: ["${PUBLISH:-127.0.0.1:8000}:8000"]
    networks: [backend, default]
    # Uploads on their way to the database or the object store.
    volumes: ["api:/data"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/healthz')"]
      interval: 10s
      timeout: 10s
      start_period: 60s

  worker:
    <<: *opforge
    command: [opforge, worker]
    deploy:
      replicas: ${WORKERS:-2}
    # Each worker gets its own, for builds and the linker's cache.
    volumes: [/data]
    pids_limit: 4096
    healthcheck:
      test: [CMD, opforge, worker, --check]
      interval: 30s
      timeout: 20s
      start_period: 120s

networks:
  backend:
    # The workers have no route out. Add `default` to their networks for an object store that is not on this one.
    internal: true

volumes:
  postgres:
  redis:
  api:
