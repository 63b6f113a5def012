#!/bin/bash
# Submits two time slots for each member; the second starts once the first has ended well.
# Flags are passed on, as in: ./submit.sh -A ab1234 -p compute
set -euo pipefail
cd "$(dirname "$0")"

for member in steady runaway drifting; do
  spec=$member/cluster.yaml
  mpicluster run --detach "$@" "$spec" member.py -- "$member"
  first=$(mpicluster status --json "$spec" | python3 -c 'import json, sys; print(json.load(sys.stdin)["job_id"])')
  mpicluster run --detach "$@" --after "$first" "$spec" member.py -- "$member"
done
