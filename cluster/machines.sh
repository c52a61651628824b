#!/usr/bin/env bash
# Start a cluster of a few machines, each with tiif-ray installed and the same file at
# ~/.ray/auth_token (create it once with `ray get-auth-token --generate`, and copy it).
#   on the head:     cluster/machines.sh head
#   on the others:   cluster/machines.sh join HEAD_HOST
#   on the client:   ssh -N -L 8265:127.0.0.1:8265 HEAD_HOST &   then   make submit JOB=…
# Further options go to `ray start`. Set HF_TOKEN and other keys first: workers inherit them.
set -euo pipefail

export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export RAY_process_group_cleanup_enabled=true  # Killing a judge also kills vLLM's subprocess.

case ${1:-} in
  head) exec ray start --head --port=6379 --dashboard-host=127.0.0.1 "${@:2}" ;;
  join) exec ray start --address="${2:?the head host is required}:6379" "${@:3}" ;;
  *) echo "usage: $0 head | join HEAD_HOST" >&2 && exit 2 ;;
esac
