# This image holds the webhook, the agent, and the aliquot command, which a pod's init container runs.
# Build it with docker/build, which prepares the context.
FROM scratch
COPY root/ /
ENV PATH=/usr/bin
USER 65532:65532
CMD ["aliquot", "--help"]
