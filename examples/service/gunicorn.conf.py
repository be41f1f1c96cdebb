wsgi_app = "app:app"
worker_class = "uvicorn_worker.UvicornWorker"
workers = 2
preload_app = True
# A stopping worker has this long to finish its requests. Kubernetes must wait longer than this.
graceful_timeout = 30
control_socket_disable = True  # The container's user has no home folder for it.
