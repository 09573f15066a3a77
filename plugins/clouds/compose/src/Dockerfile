ARG BASE=scratch
FROM $BASE
USER root
COPY install-sshd.sh /var/lib/schedhost/
RUN ["sh", "/var/lib/schedhost/install-sshd.sh"]
