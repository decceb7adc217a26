# A cluster on one machine. Put POSTGRES_PASSWORD, SUBFLOWS_MODEL and the model's key in a file .env here, then:
#   docker compose up --scale worker=4
name: subflows

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: subflows
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["journal:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1]
      interval: 2s
      retries: 30

  temporal: # the development server, which has no authentication
    image: temporalio/temporal:1.7.0
    command: server start-dev --ip 0.0.0.0 --db-filename /home/temporal/tickets.db
    ports: ["127.0.0.1:7233:7233", "127.0.0.1:8233:8233"]
    volumes: ["tickets:/home/temporal"]
    healthcheck:
      test: [CMD, temporal, operator, cluster, health]
      interval: 2s
      retries: 30

  worker:
    build:
      context: ../..
      dockerfile_inline: |
        FROM python:3.13-slim
        COPY pyproject.toml README.md LICENSE /subflows/
        COPY src /subflows/src
        COPY sandbox /subflows/sandbox
        RUN pip install --no-cache-dir "/subflows[temporal]"
        COPY examples/cluster/app.py /app/
        WORKDIR /app
        USER nobody
    command: subflows worker --app app:options
    env_file: [.env]
    environment:
      SUBFLOWS_STORE: postgresql://subflows@postgres/subflows
      SUBFLOWS_CLUSTER: temporal://temporal:7233/subflows
      PGPASSWORD: ${POSTGRES_PASSWORD}
    stop_grace_period: 35s # longer than --drain
    restart: unless-stopped
    depends_on:
      postgres: {condition: service_healthy}
      temporal: {condition: service_healthy}

volumes:
  journal:
  tickets:
