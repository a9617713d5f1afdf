# From the root of the checkout: docker build --file deploy/Dockerfile --tag occfm:0.3.0 .
FROM python:3.11.14-slim-bookworm AS base

FROM base AS build
ARG EXTRAS=s3,msk
# Empty for the portable target of the image's architecture.
ARG NUMBA_CPU_NAME=
WORKDIR /source
COPY . .
RUN deploy/install.sh /opt/occfm "$EXTRAS"

FROM base
COPY --from=build /opt/occfm /opt/occfm
RUN useradd --uid 10001 --user-group --home-dir /var/lib/occfm --no-create-home occfm \
    && install --directory --owner occfm --group occfm /var/lib/occfm /var/cache/occfm
ENV PATH=/opt/occfm/bin:$PATH
ENV OCCFM_METRICS__HOST=0.0.0.0
ENV OCCFM_LOG__FORMAT=json
# Numeric, so that Kubernetes can see that it is not root.
USER 10001:10001
WORKDIR /var/lib/occfm
EXPOSE 9464 8501
ENTRYPOINT ["occfm"]
CMD ["run", "--config", "/etc/occfm/occfm.toml"]
