# MODEL_BASE=/absolute/path/to/RUN/serving docker compose -f export/compose.yaml up
services:
  serving:
    image: tensorflow/serving:2.20.0
    extends:
      file: server_flags.yaml
      # BATCHING is true or false. It is off by default: in a merged batch, one damaged image fails every request.
      service: batching-${BATCHING:-false}
    environment:
      # TensorFlow leaves oneDNN off on AVX2 processors, where the export is still faster with it.
      TF_ENABLE_ONEDNN_OPTS: "1"
    ports:
      # Loopback only, since the server has no authentication.
      - "127.0.0.1:8500:8500"
      - "127.0.0.1:8501:8501"
    volumes:
      - type: bind
        source: ${MODEL_BASE:?Set MODEL_BASE to the absolute path of a directory of versions, such as RUN/serving}
        target: /models/middlegan
        read_only: true
      - ./models.config:/config/models.config:ro
      - ./batching.config:/config/batching.config:ro
