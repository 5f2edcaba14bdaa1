#!/bin/sh
# The pedestrian job with the S3 server, the scheduler, two workers and the client each in a network
# namespace of its own, over TLS. One worker's link is cut in mid-fit, and then the driver's.
# Usage, as root: namespaces.sh STORES, where STORES is the folder that `dpoly pedestrians` wrote.
# Needs iproute2, SeaweedFS's `weed`, Chromium, and dpoly with its test extra, all on PATH.
set -eu
stores=$(realpath "$1") recipes=$(realpath "$(dirname "$0")/../cluster") work=$(mktemp -d) net=dpoly$$
hosts="s3 scheduler worker1 worker2 client"
cd "$work"
on() { place=$1; shift; ip netns exec "$net-$place" "$@"; }
clean() {
    for host in $hosts switch; do
        ip netns pids "$net-$host" | xargs -r kill -9
        ip netns delete "$net-$host"
    done
    rm -rf "$work"
}
trap clean EXIT
trap "exit 1" INT TERM

ip netns add "$net-switch"
on switch ip link add hub up type bridge
number=0
for host in $hosts; do
    number=$((number + 1))
    ip netns add "$net-$host"
    on switch ip link add "$host" up master hub type veth peer name eth0 netns "$net-$host"
    on "$host" sh -c "ip address add 10.77.0.$number/24 dev eth0; ip link set eth0 up; ip link set lo up"
done

export AWS_ENDPOINT_URL=http://10.77.0.1:8333 AWS_ACCESS_KEY_ID=dummy AWS_SECRET_ACCESS_KEY=dummy
export AWS_DEFAULT_REGION=us-east-1 AWS_EC2_METADATA_DISABLED=true
unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY
sh "$recipes/certificates.sh" keys
mkdir objects
on s3 weed server -s3 -ip 10.77.0.1 -dir objects -master.telemetry=false >s3.log 2>&1 &
on scheduler sh "$recipes/scheduler.sh" keys 10.77.0.2 >scheduler.log 2>&1 &
for worker in worker1 worker2; do
    on $worker sh "$recipes/worker.sh" keys tls://10.77.0.2:8786 --nthreads 1 >$worker.log 2>&1 &
done
until on client python -c "import s3fs; s3fs.S3FileSystem().mkdir('data')" 2>/dev/null; do sleep 2; done
on client python -c "import s3fs; s3fs.S3FileSystem().put('$stores/', 's3://data/', recursive=True, batch_size=4)"

newest_run="
import shutil
from playwright.sync_api import sync_playwright
with sync_playwright() as playwright:
    quiet = ['--disable-background-networking', '--disable-component-update', '--disable-sync']
    page = playwright.chromium.launch(executable_path=shutil.which('chromium'), args=quiet).new_page()
    page.goto('http://127.0.0.1:8787/dpoly')
    page.wait_for_timeout(8000)
    print(*page.locator('section').first.locator('.status, .alert').all_inner_texts(), sep=': ')
"
cluster="--scheduler tls://10.77.0.2:8786"
tls="$cluster --tls-ca-file keys/ca.pem --tls-cert keys/client.pem --tls-key keys/client.key"
echo "== Without a certificate"
if on client dpoly train s3://data/train.zarr -o s3://data/refused $cluster -q; then exit 1; fi
echo "== Undisturbed"
on client dpoly train s3://data/train.zarr -o s3://data/whole $tls --json -q
on client dpoly evaluate s3://data/whole s3://data/test.zarr $tls --json -q
echo "== With one worker cut off"
on client dpoly train s3://data/train.zarr -o s3://data/cut --checkpoint s3://data/saved $tls --json 2>fit.log &
fit=$!
until grep -q "choosing alpha" fit.log; do sleep 0.2; done
on switch ip link set worker2 down
wait $fit || { cat fit.log; exit 1; }
on client dpoly evaluate s3://data/cut s3://data/test.zarr $tls --json -q
echo "== With the driver cut off, as the dashboard shows it"
on client dpoly train s3://data/train.zarr -o s3://data/alone $tls --json 2>alone.log &
until grep -q "choosing alpha" alone.log; do sleep 0.2; done
on switch ip link set client down
on scheduler python -c "$newest_run"
on switch ip link set client up
wait $! || { cat alone.log; exit 1; }
on scheduler python -c "$newest_run"
