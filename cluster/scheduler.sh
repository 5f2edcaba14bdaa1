#!/bin/sh
# Start a dask scheduler that admits only workers and clients with a TLS certificate from certificates.sh.
# Its dashboard listens only on 127.0.0.1.
# Usage: scheduler.sh CERTIFICATES HOST [options of `dask scheduler`]
set -eu
certificates=$1 host=$2
shift 2
export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True
exec dask scheduler --protocol tls --host "$host" --port 8786 --dashboard-address 127.0.0.1:8787 \
    --preload dpoly.monitor.dashboard \
    --tls-ca-file "$certificates/ca.pem" --tls-cert "$certificates/scheduler.pem" \
    --tls-key "$certificates/scheduler.key" "$@"
