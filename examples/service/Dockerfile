# Build it from the repository's root: docker build -f examples/service/Dockerfile -t support .
FROM python:3.13-slim
COPY . /source
RUN pip install --no-cache-dir "/source[postgres]" --requirement /source/examples/service/requirements.txt
WORKDIR /source/examples/service
USER 65534
# This form makes gunicorn the first process, so that it gets SIGTERM. A shell would not pass it on.
CMD ["gunicorn", "--bind", "0.0.0.0:8000"]
