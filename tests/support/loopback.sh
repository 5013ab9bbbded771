#!/bin/sh
# Runs a command in a network of its own, which has only loopback. Needs root.
# The second address makes getaddrinfo believe that IPv4 is configured.
exec unshare --net --uts sh -c 'ip link set lo up && ip addr add 127.0.0.2/8 dev lo && hostname localhost && exec "$@"' - "$@"
