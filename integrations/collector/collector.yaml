extensions:
  file_storage:
    directory: /var/lib/otelcol/queue
    create_directory: true

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 127.0.0.1:4317
      http:
        endpoint: 127.0.0.1:4318

exporters:
  otlp_http/ledger: # older Collectors call this exporter otlphttp
    endpoint: ${env:ARCAEON_RECEIVER_URL}
    headers:
      Authorization: Bearer ${env:ARCAEON_RECEIVER_KEY}
    retry_on_failure:
      max_elapsed_time: 0s # never give up
    sending_queue:
      storage: file_storage
      num_consumers: 1 # keeps spans in order

service:
  extensions: [file_storage]
  pipelines:
    # No sampling or filtering here. Give other backends pipelines of their own.
    traces/ledger:
      receivers: [otlp]
      exporters: [otlp_http/ledger]
