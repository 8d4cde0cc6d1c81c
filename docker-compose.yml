# docs/docker.md explains each variable. Set them in the shell, or in a .env file beside this one.
name: tagloom

services:
  tagloom: &tagloom
    build: .
    init: true
    restart: unless-stopped
    stop_grace_period: 2m
    user: "${TAGLOOM_UID:-1000}:${TAGLOOM_GID:-1000}"
    security_opt: ["no-new-privileges:true"]
    ports:
      - "${TAGLOOM_PUBLISH:-127.0.0.1}:${TAGLOOM_PORT:-8000}:8000"
    environment:
      - TAGLOOM_API_KEY=${TAGLOOM_API_KEY:-}
      # In its own network the service listens on every address, so it needs this opt-out to start without a key.
      # TAGLOOM_PUBLISH changes the variable's name, which cancels the opt-out. A nested `:?` cannot enforce the key:
      # Compose 2.x evaluates it unconditionally.
      - TAGLOOM_ALLOW_UNAUTHENTICATED${TAGLOOM_PUBLISH:+_CANCELLED}=true
      - TAGLOOM_ALLOWED_HOSTS=tagloom,${TAGLOOM_ALLOWED_HOSTS:-}
      - TAGLOOM_DATABASE_URL=${TAGLOOM_DATABASE_URL:-${TAGLOOM_POSTGRES_PASSWORD:+postgresql://tagloom@postgres/tagloom}}
      - PGPASSWORD=${TAGLOOM_POSTGRES_PASSWORD:-}
      - TAGLOOM_READ_ONLY_API_KEY
      - TAGLOOM_CORS_ORIGINS
      - TAGLOOM_THREADS
      - TAGLOOM_QUEUE_SIZE
      - TAGLOOM_SPOOL_MEGABYTES
      - TAGLOOM_UPLOAD_TIMEOUT_SECONDS
      - TAGLOOM_RELOAD_SECONDS
      - TAGLOOM_LOG_LEVEL
      - IMMICH_API_KEY
      - AWS_ACCESS_KEY_ID
      - AWS_SECRET_ACCESS_KEY
      - AWS_SESSION_TOKEN
      - AWS_DEFAULT_REGION
      - AWS_ENDPOINT_URL
    volumes:
      - data:/data
      - cache:/cache
      - "${TAGLOOM_PHOTOS:-no-photos}:/photos:${TAGLOOM_PHOTOS_MODE:-ro}"
    depends_on:
      postgres:
        condition: service_healthy
        required: false

  sync:
    <<: *tagloom
    profiles: [sync]
    command: sync ${TAGLOOM_SYNC_OPTIONS:---every 15m}
    ports: []
    healthcheck:
      disable: true

  postgres:
    profiles: [postgres]
    # tagloom does not use pgvector, but a format-1 database needs the extension in order to migrate.
    image: pgvector/pgvector:pg18
    restart: unless-stopped
    environment:
      POSTGRES_USER: tagloom
      POSTGRES_PASSWORD: "${TAGLOOM_POSTGRES_PASSWORD:-}"
    volumes:
      - postgres:/var/lib/postgresql
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=tagloom]
      interval: 5s
      start_period: 1m

volumes:
  data:
  cache:
  postgres:
  no-photos:
