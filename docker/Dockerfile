# From the repository's root: docker build -f docker/Dockerfile -t fairlane .

FROM foundationdb/foundationdb:7.3.63 AS foundationdb

# The full image has a compiler, for dependencies that have no wheel for this platform.
FROM python:3.11-bookworm AS build
COPY . /source
RUN python -m venv /opt/fairlane \
    && /opt/fairlane/bin/pip install --no-cache-dir --constraint /source/constraints.txt /source

FROM python:3.11-slim-bookworm
COPY --from=foundationdb /usr/lib/libfdb_c.so /usr/lib/
COPY --from=build /opt/fairlane /opt/fairlane
ENV PATH=/opt/fairlane/bin:$PATH PYTHONUNBUFFERED=1
# tini reaps what a killed handler leaves behind, which process 1 must do.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -r /var/lib/apt/lists/*
RUN ldconfig && useradd --uid 10001 --create-home fairlane
USER 10001
WORKDIR /home/fairlane
# A client library that does not load fails the build, not the first start.
RUN python -c "import fdb; fdb.api_version(730)"
ENTRYPOINT ["tini", "--", "fairlane"]
CMD ["--help"]
