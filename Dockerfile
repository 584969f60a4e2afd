# Trueup, and the workspace beside this file. For a workspace of your own, see docs/deployment.md.
FROM python:3.12-slim

COPY pyproject.toml constraints.txt README.md trueup.yaml /source/
COPY orchestration /source/orchestration
COPY ch_ddl /source/ch_ddl
COPY dbt_project /source/dbt_project
RUN pip install --no-cache-dir --constraint /source/constraints.txt '/source[deploy,kafka,logs]' \
    && rm -r /source \
    && useradd --create-home trueup \
    && install -d -o trueup /workspace /dagster /dagster/storage

COPY --chown=trueup deploy/dagster.yaml /dagster/
COPY --chown=trueup trueup.yaml /workspace/
COPY --chown=trueup ch_ddl /workspace/ch_ddl
COPY --chown=trueup dbt_project /workspace/dbt_project

USER trueup
WORKDIR /workspace
ENV DAGSTER_HOME=/dagster DBT_SEND_ANONYMOUS_USAGE_STATS=false
