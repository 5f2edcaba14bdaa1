#!/bin/sh
# Start a dask worker that connects over TLS to a scheduler started by scheduler.sh.
# Usage: worker.sh CERTIFICATES tls://HOST:8786 [options of `dask worker`]
set -eu
certificates=$1
shift
export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True
# Raise malloc's thresholds. Otherwise it returns the temporary arrays of each batch of rows to the operating
# system, and the next batch pays page faults to get the memory back.
export MALLOC_TRIM_THRESHOLD_=67108864 MALLOC_MMAP_THRESHOLD_=8388608
exec dask worker --no-dashboard --dashboard-address 127.0.0.1:0 --tls-ca-file "$certificates/ca.pem" \
    --tls-cert "$certificates/worker.pem" --tls-key "$certificates/worker.key" "$@"
