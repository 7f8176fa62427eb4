# The demo's model on one host, for other hosts to call: serve deploy serve/cpu.yaml
# The key is never in this file. Start Ray with the secret in DINEX_API_KEY, or the ingress fails to start.
proxy_location: HeadOnly
http_options: {host: 0.0.0.0, port: 8000}

applications:
  - name: dinex
    route_prefix: /
    import_path: dinex.serving.app:build
    args:
      models:
        demo: runs/demo/model  # Relative to the directory in which Ray was started.
