# Two replicas behind HAProxy. docs/deployment.md has the commands that fill ./secrets.
name: nnhal

x-replica: &replica
  image: nnhal
  build: { context: .., dockerfile: deploy/Dockerfile }
  environment: &settings
    NNHAL_TOKENS: /secrets/tokens
    NNHAL_TLS_CERT: /secrets/cert.pem
    NNHAL_TLS_KEY: /secrets/key.pem
    NNHAL_METRICS_LISTEN: 0.0.0.0:9464
    NNHAL_DRAIN_DELAY: 2
    NNHAL_MAX_CONNECTION_AGE: 300
  volumes:
    - ./secrets:/secrets:ro # the folder, so that replaced files are seen
    - cache:/var/cache/nnhal
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  cpus: 2
  mem_limit: 2g
  stop_grace_period: 30s
  restart: unless-stopped

services:
  # A direct channel must reach the replica that gave its ticket, so each has a port of its own.
  a:
    <<: *replica
    environment: { <<: *settings, NNHAL_DIRECT_LISTEN: 50061 }
  b:
    <<: *replica
    environment: { <<: *settings, NNHAL_DIRECT_LISTEN: 50062 }
  haproxy:
    image: docker.io/library/haproxy:2.6-alpine
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    ports: ["50051:50051", "50061:50061", "50062:50062"]
    depends_on: [a, b]
    read_only: true
    cap_drop: [ALL]
    restart: unless-stopped

volumes:
  cache:
