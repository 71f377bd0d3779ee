# For Docker, Podman and Vagrant's Docker provider; docs/install.md has the commands.
FROM debian:12-slim
COPY . /usr/src/testbed
RUN PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1 bash /usr/src/testbed/scripts/provision root && rm -rf /var/lib/apt/lists/*
ENV LANG=C.UTF-8
WORKDIR /work
CMD ["testbed", "--help"]
