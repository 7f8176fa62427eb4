# Both pipelines on a GPU cluster, where each network scales on its own. Set your bucket.
# The key is never in this file. Start every node with the secret in DINEX_API_KEY, or the ingress fails to start.
proxy_location: EveryNode
http_options: {host: 0.0.0.0, port: 8000}

applications:
  - name: dinex
    route_prefix: /
    import_path: dinex.serving.app:build
    args:
      models:
        esnli: s3://my-bucket/esnli/model
        snli: s3://my-bucket/snli-layers/model
      limits: {queued_rows: 1024}
    deployments:
      - name: esnli-generator
        ray_actor_options: {num_cpus: 2, num_gpus: 1}
        autoscaling_config: {min_replicas: 1, max_replicas: 6, target_ongoing_requests: 48}
      - name: esnli-predictor
        ray_actor_options: {num_cpus: 2, num_gpus: 0.5}
        autoscaling_config: {min_replicas: 1, max_replicas: 2, target_ongoing_requests: 48}
      - name: snli-layers
        ray_actor_options: {num_cpus: 2, num_gpus: 0.5}
        autoscaling_config: {min_replicas: 1, max_replicas: 2, target_ongoing_requests: 48}
