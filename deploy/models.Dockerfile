# A store as an image, for the init container: docker build -f deploy/models.Dockerfile model_store
FROM docker.io/library/busybox:1.37
COPY --chown=10001 . /models
USER 10001
