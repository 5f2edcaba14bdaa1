#!/bin/sh
# Make a private certificate authority, and TLS certificates for a scheduler, its workers and a client.
# Usage: certificates.sh DIR
set -eu
umask 077
mkdir "$1"
cd "$1"
key="-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 365"
openssl req -x509 $key -subj /CN=dpoly-ca -addext keyUsage=critical,keyCertSign -keyout ca.key -out ca.pem 2>/dev/null
for role in scheduler worker client; do
    openssl req -x509 $key -subj "/CN=$role" -CA ca.pem -CAkey ca.key \
        -addext basicConstraints=critical,CA:FALSE -keyout $role.key -out $role.pem 2>/dev/null
done
echo "Give each machine ca.pem and its role's two files. Keep ca.key to yourself."
