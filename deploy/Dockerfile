# A HERDS node. From the top of the repository:
#
#   docker build -f deploy/Dockerfile -t herds .
#   docker build -f deploy/Dockerfile -t herds:gpu --build-arg EXTRAS=cuda12 .

# Any image with python3 and its venv module. Clients need the same minor version of Python.
ARG BASE=python:3.11-slim
# Where pip runs: BASE, or BASE plus a site's mirrors or compilers, which stay out of the result.
ARG BUILDER=${BASE}

# The libraries have their own layer, which a change to HERDS leaves alone. As in pip, a module
# that does not compile is no error.
FROM ${BUILDER} AS libraries
# Extras of pyproject.toml, and further requirements for transforms, both between spaces.
ARG EXTRAS=""
ARG PACKAGES=""
ENV PATH=/opt/herds/bin:${PATH} PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY pyproject.toml deploy/requirements.py ./
RUN python3 -m venv /opt/herds \
    && python3 requirements.py ${EXTRAS} >requirements.txt \
    && pip install --no-compile --requirement requirements.txt ${PACKAGES} \
    && (python3 -m compileall -qq -j 0 -x /tests/ /opt/herds || true)

FROM libraries AS package
COPY . .
RUN pip install --no-deps --no-warn-script-location --root /package .

FROM ${BASE}
# A new volume takes its owner from the directory that it covers.
RUN echo 'herds:x:7400:7400::/tmp:/bin/sh' >>/etc/passwd \
    && echo 'herds:x:7400:' >>/etc/group \
    && install -d -o herds -g herds -m 750 /etc/herds /var/lib/herds
ENV PATH=/opt/herds/bin:${PATH} HERDS_PEERS=/etc/herds/peers.yaml
# By number, so that Kubernetes can tell that it is not root.
USER 7400:7400
WORKDIR /tmp
CMD ["herds-node", "--help"]
COPY --from=libraries /opt/herds /opt/herds
COPY --from=package /package/opt/herds /opt/herds
