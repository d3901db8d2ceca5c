# One image for a hub, a site and every other command. Build it from the root of the repository:
#
#     docker build -f examples/packaging/Dockerfile -t fedplat --build-arg EXTRAS=privacy,pretrained .

ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source

# PyTorch is most of the image. In a layer of its own, it is not fetched again when fedplat changes.
COPY constraints.txt .
RUN python -m venv /opt/fedplat \
    && /opt/fedplat/bin/pip install --no-cache-dir --constraint constraints.txt torch

COPY . .
# A wheel for "any" platform is one whose C kernels did not compile.
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel . \
    && test ! -e /wheel/fedplat-*-any.whl
# The extras of pyproject.toml, with commas between.
ARG EXTRAS=""
RUN wheel=$(echo /wheel/fedplat-*.whl) \
    && /opt/fedplat/bin/pip install --no-cache-dir --constraint constraints.txt "$wheel${EXTRAS:+[$EXTRAS]}"

FROM ${BASE}
RUN apt-get update \
    && apt-get install -y --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /var/lib/fedplat --shell /usr/sbin/nologin fedplat \
    && install -d -o fedplat -g fedplat -m 0700 /var/lib/fedplat
COPY --from=build /opt/fedplat /opt/fedplat
ENV PATH=/opt/fedplat/bin:$PATH \
    FEDPLAT_CACHE=/var/lib/fedplat/cache
# A number, since Kubernetes cannot tell from a name that the user is not root.
USER 10001:10001
WORKDIR /var/lib/fedplat
EXPOSE 9460
# tini passes signals on, and reaps the processes of jobs whose parent has ended.
ENTRYPOINT ["tini", "--"]
CMD ["fedplat", "--help"]
