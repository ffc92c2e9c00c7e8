# Any Debian image with Python 3.11 or later and its headers will do.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libjpeg62-turbo-dev \
    && python -m venv /opt/batchwire
WORKDIR /source
COPY . .
# EXTRAS=server,video adds video and M4A. It is left out because PyAV bundles GPL codecs.
ARG EXTRAS=server
RUN /opt/batchwire/bin/pip install --no-cache-dir -c constraints.txt ".[$EXTRAS]"
# 0 keeps the libraries whole, for Python sources and maps that need more of them than the server does.
ARG SLIM=1
RUN if [ "$SLIM" = 1 ]; then scripts/slim_environment.sh /opt/batchwire; fi

FROM ${BASE}
RUN apt-get update \
    && apt-get install -y --no-install-recommends libjpeg62-turbo tini \
    && apt-get clean \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 batchwire \
    && useradd --uid 10001 --gid 10001 --no-create-home --home-dir /nonexistent batchwire \
    && install -d -o 10001 -g 10001 /var/cache/batchwire \
    && install -d /data
COPY --from=build /opt/batchwire /opt/batchwire
ENV PATH=/opt/batchwire/bin:$PATH
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
# pip lets the compiled modules fail to build, which would leave a slower image and no error.
RUN python -c "import sys; from batchwire_server.base.kernel.compiled import slow_path; sys.exit(slow_path() or 0)"

# Data, health and metrics.
EXPOSE 7420 7421 7422
HEALTHCHECK --interval=15s --timeout=10s --start-period=30s CMD ["batchwire", "health"]
# tini reaps what Python workers leave behind, and passes SIGTERM on even while the server is starting.
ENTRYPOINT ["tini", "-s", "--", "batchwire"]
# Without a token, a certificate and its key mounted there, the server refuses to start.
CMD ["serve", "--allow", "/data", "--token-file", "/run/secrets/batchwire-token", \
     "--tls-cert", "/run/secrets/batchwire.crt", "--tls-key", "/run/secrets/batchwire.key", \
     "--listen", "0.0.0.0:7420", "--health-listen", "127.0.0.1:7421"]
