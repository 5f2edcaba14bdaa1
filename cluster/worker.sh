#!/bin/sh
# A worker of that scheduler. Usage: worker.sh CERTIFICATES tls://HOST:8786 [options of `dask worker`]
set -eu
certificates=$1
shift
export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True
# Without these, malloc hands each tile's arrays back to the system and then faults them in again.
export MALLOC_TRIM_THRESHOLD_=67108864 MALLOC_MMAP_THRESHOLD_=8388608
exec dask worker --no-dashboard --dashboard-address 127.0.0.1:0 --tls-ca-file "$certificates/ca.pem" \
    --tls-cert "$certificates/worker.pem" --tls-key "$certificates/worker.key" "$@"
