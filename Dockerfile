FROM python:3.12-slim AS build
COPY pyproject.toml constraints.txt README.md /source/
COPY src /source/src
RUN python -m venv /opt/gpuplan \
    && /opt/gpuplan/bin/pip install --no-cache-dir -c /source/constraints.txt "/source[postgres]"

FROM python:3.12-slim
# LightGBM needs OpenMP.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home --home-dir /var/lib/gpuplan gpuplan
COPY --from=build /opt/gpuplan /opt/gpuplan
ENV PATH=/opt/gpuplan/bin:$PATH \
    GPUPLAN_CONFIG=/etc/gpuplan/gpuplan.yaml \
    NUMBA_CACHE_DIR=/var/lib/gpuplan/.cache/numba \
    PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /var/lib/gpuplan
ENTRYPOINT ["gpuplan"]
CMD ["up"]
