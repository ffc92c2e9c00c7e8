# A server for trying Batchwire out on one machine:
#
#   mkdir -m 700 secrets && openssl rand -hex 32 > secrets/batchwire-token
#   BATCHWIRE_DATA=/path/to/shards BATCHWIRE_TOKEN_FILE=$PWD/secrets/batchwire-token \
#     docker compose -f deploy/compose.yaml up --build
#
# It has no TLS, so its ports must stay on loopback.
name: batchwire

services:
  batchwire:
    build: ..
    command:
      - serve
      - --allow=/data
      - --listen=0.0.0.0:7420
      - --token-file=/run/secrets/batchwire-token
      - --allow-plaintext
      - --health-listen=127.0.0.1:7421
      - --metrics-listen=0.0.0.0:7422
      - --cache-dir=/var/cache/batchwire
      - --cache-size=8Gi
    ports:
      - 127.0.0.1:7420:7420
      - 127.0.0.1:7422:7422
    volumes:
      - type: bind
        source: ${BATCHWIRE_DATA:?Set BATCHWIRE_DATA to the absolute path of a folder of shards}
        target: /data
        read_only: true
      - type: volume
        source: cache
        target: /var/cache/batchwire
    secrets: [batchwire-token]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 20s

volumes:
  cache:

secrets:
  batchwire-token:
    file: ${BATCHWIRE_TOKEN_FILE:?Set BATCHWIRE_TOKEN_FILE to the absolute path of a file that holds a token}
