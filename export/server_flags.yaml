# The flags that compose.yaml selects by $BATCHING.
# TF Serving exits at start-up if it gets --batching_parameters_file while batching is disabled.
services:
  batching-false:
    command:
      - --model_config_file=/config/models.config
  batching-true:
    command:
      - --model_config_file=/config/models.config
      - --enable_batching=true
      - --batching_parameters_file=/config/batching.config
