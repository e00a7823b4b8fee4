# From the repository root: docker build -f deploy/Dockerfile -t mentionflow .

# The full image has a compiler, for a platform where a dependency has no wheel.
FROM python:3.14-trixie AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY worker worker
RUN python -m venv /opt/mentionflow && /opt/mentionflow/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.14-slim-trixie
COPY --from=build /opt/mentionflow /opt/mentionflow
ENV PATH=/opt/mentionflow/bin:$PATH \
    MENTIONFLOW_HTTP_HOST=0.0.0.0 \
    MENTIONFLOW_HTTP_PORT=9464 \
    MENTIONFLOW_LOG_FORMAT=json
# A numeric ID, because Kubernetes cannot check runAsNonRoot against a name.
USER 10001:10001
EXPOSE 9464
HEALTHCHECK --interval=15s --start-period=60s CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['MENTIONFLOW_HTTP_PORT']), 10); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["mentionflow"]
CMD ["run"]
