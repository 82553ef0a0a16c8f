# The server with the default model, and no torch. This file has never been built.
#   docker build -t thinkomni . && docker run -p 8000:8000 -e THINKOMNI_TOKEN=... thinkomni
FROM python:3.11-slim
RUN --mount=target=/source,rw pip install --no-cache-dir "/source[cpu,serve]"
USER nobody
EXPOSE 8000
CMD ["thinkomni", "serve", "--host", "0.0.0.0", "--port", "8000"]
