# Any Debian with Python 3.11 or later, and its venv module, can be the base.
ARG BASE=python:3.12-slim-bookworm

FROM $BASE AS build
ARG PIP_INDEX_URL
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /tools && python3 -m venv --without-pip /opt/opl
WORKDIR /source

# The libraries have their own layer, so that a change to opl does not download them again.
COPY pyproject.toml deploy/installer/library_pruner.py ./
# The optional dependency group to install: empty, flower or media.
ARG EXTRA=""
RUN python3 -c 'import sys, tomllib; opl = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
print(*opl["dependencies"], *opl["optional-dependencies"].get(sys.argv[1], ()), sep="\n")' \
        "$EXTRA" >requirements.txt \
    && /tools/bin/pip --python /opt/opl/bin/python install --no-compile --requirement requirements.txt \
    && /tools/bin/pip --python /opt/opl/bin/python uninstall --yes hf-xet \
    && /opt/opl/bin/python library_pruner.py \
    && python3 -m compileall -q /opt/opl/lib
COPY . .
RUN /tools/bin/pip --python /opt/opl/bin/python install --no-deps .

FROM $BASE
# The lab limits a link's rate with iproute2.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends iproute2 \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/* /usr/share/doc/* /usr/share/man/* \
    && useradd --uid 10001 --home-dir /node opl \
    && install --directory --owner opl --group opl --mode 750 /node
COPY --from=build /opt/opl /opt/opl
# Trunks are small, so they are downloaded from the hub over HTTP, without Xet.
ENV PATH=/opt/opl/bin:$PATH OPL_NODE=/node HF_HUB_DISABLE_XET=1
USER opl
VOLUME /node
EXPOSE 4765
HEALTHCHECK --interval=20s --timeout=20s --start-period=10m CMD ["opl-cli", "status"]
# The arguments are those of `opl-cli init`, and are ignored once the node exists.
ENTRYPOINT ["python3", "-m", "opl.daemon.container"]
