FROM python:3.14-slim AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY requirements.txt ./
RUN python -m venv --without-pip /opt/tagloom
RUN python -m pip --python /opt/tagloom install --requirement requirements.txt
COPY pyproject.toml README.md LICENSE ./
COPY app app
COPY training training
RUN python -m pip --python /opt/tagloom install --no-deps .

FROM python:3.14-slim
# `write --embed` runs ExifTool.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libimage-exiftool-perl \
    && rm -r /var/lib/apt/lists/*
COPY --from=build /opt/tagloom /opt/tagloom
# A new volume takes its mode from these, so any UID can make its own private directory inside.
RUN install -d -m 1777 /data /cache
# HOME and USER, because the UID that a user picks has no account here.
ENV PATH=/opt/tagloom/bin:$PATH \
    HOME=/cache \
    USER=tagloom \
    XDG_DATA_HOME=/data \
    XDG_CACHE_HOME=/cache \
    TAGLOOM_HOST=0.0.0.0
USER 1000:1000
WORKDIR /data
VOLUME ["/data", "/cache"]
EXPOSE 8000
# The first start fetches and builds the encoder.
HEALTHCHECK --interval=30s --timeout=10s --start-period=15m \
    CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ.get('TAGLOOM_PORT') or 8000), timeout=5); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["tagloom"]
CMD ["serve"]
