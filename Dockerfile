# Two images, for amd64 and arm64 alike:
#
#     docker build -t joulefl .                           every command
#     docker build -t joulefl-client --target client .    a device: no plotting or server libraries
ARG PYTHON_IMAGE=python:3.12-slim-bookworm

FROM ${PYTHON_IMAGE} AS wheel
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source

FROM ${PYTHON_IMAGE} AS libraries
# There is no fallback. Empty asks for pip's default index, whose build brings 5 GB of CUDA.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1 \
    FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
COPY deploy/requirements /requirements
# A new volume takes its owner from the folder that it is mounted on.
RUN pip install --upgrade pip \
    && pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} -r /requirements/torch.txt \
    && pip install -r /requirements/client.txt \
    && useradd --create-home --uid 10001 joulefl \
    && install -d -m 700 -o joulefl /credentials /credentials/server /credentials/emulator /credentials/enrolment
WORKDIR /home/joulefl
ENTRYPOINT ["joulefl"]

FROM libraries AS client
RUN test "$(uname -m)" != aarch64 || python -c "import torch; assert not torch.version.cuda, 'a CUDA build: set TORCH_INDEX'"
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl
USER 10001

FROM libraries AS full
RUN pip install -r /requirements/server.txt
COPY deploy/as-host-user deploy/copy-settings /usr/local/bin/
COPY --from=wheel /wheel /wheel
RUN pip install /wheel/*.whl
USER 10001
