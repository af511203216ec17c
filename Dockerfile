# The dlq command, with the example in /app. For your own service, see docs/deploy.md.
FROM python:3.14-slim AS build
RUN python -m venv /opt/venv
COPY . /src
RUN /opt/venv/bin/pip install --no-cache-dir '/src[otel,registry]'

FROM python:3.14-slim
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /data --shell /usr/sbin/nologin dlq \
    && install --directory --owner dlq --group dlq --mode 700 /data
COPY --from=build /opt/venv /opt/venv
COPY examples/orders /app
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 XDG_CACHE_HOME=/data/cache
WORKDIR /app
# Kubernetes can verify runAsNonRoot only for a numeric user id.
USER 10001:10001
EXPOSE 6066 8080
ENTRYPOINT ["dlq"]
CMD ["worker", "--datadir", "/data/worker", "--web-host", "0.0.0.0"]
