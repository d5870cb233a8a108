# From the repository's root: docker build -f cluster/Dockerfile -t dtrain .
FROM python:3.13-slim
COPY pyproject.toml README.md LICENSE /src/
COPY dtrain /src/dtrain
RUN pip install --no-cache-dir /src && useradd --uid 1000 --create-home dtrain
USER 1000
WORKDIR /home/dtrain
CMD ["dtrain", "--help"]
