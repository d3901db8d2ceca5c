# A hub and three sites, with the made-up clinics of ../sites. In this folder:
#
#     docker compose up --detach
#     docker compose exec hub fedplat submit /example/experiment.toml --hub hub --wait
#
# Each site has its own network, and its own volumes for its state, its token and its data.
name: fedplat

x-fedplat: &fedplat
  image: fedplat-example
  pull_policy: never
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-service: &service
  <<: *fedplat
  restart: unless-stopped
  stop_grace_period: 30s
  mem_limit: 4g

x-health: &health
  interval: 30s
  timeout: 10s
  start_period: 2m

x-site: &site
  <<: *service
  depends_on:
    hub: { condition: service_healthy }
  healthcheck:
    <<: *health
    test: [CMD, fedplat, status, site.toml]

services:
  # This builds the image, writes each clinic's table, and lets the hub write tokens. It then exits.
  prepare:
    <<: *fedplat
    build:
      context: ../..
      dockerfile: examples/packaging/Dockerfile
      args:
        EXTRAS: ${FEDPLAT_EXTRAS:-}
    pull_policy: build
    # A new volume belongs to root.
    user: "0:0"
    cap_add: [CHOWN]
    working_dir: /tmp
    network_mode: none
    command: [bash, /example/prepare.sh, /example/make_files.py, /data, /tokens, "10001:10001"]
    volumes:
      - ./prepare.sh:/example/prepare.sh:ro
      - ../sites/make_files.py:/example/make_files.py:ro
      - harbour-data:/data/harbour
      - hill-data:/data/hill
      - valley-data:/data/valley
      - harbour-token:/tokens/harbour
      - hill-token:/tokens/hill
      - valley-token:/tokens/valley

  hub:
    <<: *service
    depends_on:
      prepare: { condition: service_completed_successfully }
    command: [bash, /example/start-hub.sh, "hub:9460", "harbour,hill,valley", /tokens]
    healthcheck:
      <<: *health
      test: [CMD, fedplat, status, hub]
    networks: [harbour, hill, valley]
    volumes:
      - ./start-hub.sh:/example/start-hub.sh:ro
      - ./experiment.toml:/example/experiment.toml:ro
      - hub:/var/lib/fedplat
      - harbour-token:/tokens/harbour
      - hill-token:/tokens/hill
      - valley-token:/tokens/valley

  harbour:
    <<: *site
    command: [bash, /example/start-site.sh, /token/token, /data/harbour.csv]
    networks: [harbour]
    volumes:
      - ./start-site.sh:/example/start-site.sh:ro
      - harbour:/var/lib/fedplat
      - harbour-token:/token:ro
      - harbour-data:/data:ro

  hill:
    <<: *site
    command: [bash, /example/start-site.sh, /token/token, /data/hill.csv]
    networks: [hill]
    volumes:
      - ./start-site.sh:/example/start-site.sh:ro
      - hill:/var/lib/fedplat
      - hill-token:/token:ro
      - hill-data:/data:ro

  valley:
    <<: *site
    command: [bash, /example/start-site.sh, /token/token, /data/valley.xlsx]
    networks: [valley]
    volumes:
      - ./start-site.sh:/example/start-site.sh:ro
      - valley:/var/lib/fedplat
      - valley-token:/token:ro
      - valley-data:/data:ro

networks:
  harbour:
  hill:
  valley:

volumes:
  hub:
  harbour:
  harbour-data:
  harbour-token:
  hill:
  hill-data:
  hill-token:
  valley:
  valley-data:
  valley-token:
