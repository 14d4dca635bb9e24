# riffle beside Open WebUI, whose chat is then at http://127.0.0.1:3000. Choose a key, and optionally a model:
#
#   RIFFLE_API_KEY=KEY RIFFLE_MODEL=smollm2-1.7b docker compose up
services:
  riffle:
    build:
      context: .
      target: cpu # or cuda, with `gpus` below
    # gpus: all
    # For an AMD or Intel GPU. The group is the number that `stat -c %g /dev/dri/renderD128` prints.
    # devices: [/dev/dri]
    # group_add: ["992"]
    command: [serve, --model, "${RIFFLE_MODEL:-smollm2-1.7b}"]
    environment:
      RIFFLE_API_KEY: ${RIFFLE_API_KEY:?set it to a key of your choice}
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["riffle:/data"]
    stop_grace_period: 2m # running requests get 30 s, and then the cache is saved
    restart: unless-stopped

  open-webui:
    image: ghcr.io/open-webui/open-webui:main
    depends_on:
      riffle:
        condition: service_healthy
    environment:
      OPENAI_API_BASE_URL: http://riffle:8080/v1
      OPENAI_API_KEY: ${RIFFLE_API_KEY}
      ENABLE_OLLAMA_API: "false"
    ports: ["127.0.0.1:3000:8080"]
    volumes: ["open-webui:/app/backend/data"]
    restart: unless-stopped

volumes:
  riffle:
  open-webui:
