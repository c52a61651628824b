#!/usr/bin/env bash
# Run a job on Slurm. On the login node, with tiif-ray on PATH and visible from every node:
#   cluster/slurm.sh jobs/sweep.yaml --nodes=2 --gpus-per-node=8 --time=12:00:00
# Options after the job file go to sbatch. GPUs are requested only if the job has work for them.
set -euo pipefail

job=${1:?usage: $0 JOB.yaml [SBATCH_OPTION...]}

if [ "${2:-}" != --allocated ]; then
  dry_run=$(tiif-ray run "$job" --dry-run --json)
  needs_gpu=$(python3 -c 'import json, sys; print(json.load(sys.stdin)["needs_gpu"])' <<<"$dry_run")
  if [ "$needs_gpu" = False ]; then
    exec tiif-ray run "$job"  # At most OCR and calls to servers remain.
  fi
  # Whole nodes, because `ray symmetric-run` stops every Ray process on them.
  exec sbatch --job-name=tiif-ray --exclusive --requeue "${@:2}" "$0" "$job" --allocated
fi

if [ "$SLURM_JOB_NUM_NODES" = 1 ]; then
  exec tiif-ray run "$job"  # The embedded Ray sizes itself to the allocation.
fi

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
address=${nodes%%$'\n'*}:6379
RAY_AUTH_TOKEN=$(python3 -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export RAY_process_group_cleanup_enabled=true RAY_SYMMETRIC_RUN_CLUSTER_WAIT_TIMEOUT=600

# Ray and vLLM create Unix sockets under these, and a socket path has at most 107 bytes.
temp_directory=${RAY_TMPDIR:-${TMPDIR:-/tmp}}
if [ ${#temp_directory} -gt 39 ]; then
  export RAY_TMPDIR=/tmp/tiif-ray-$SLURM_JOB_ID VLLM_RPC_BASE_PATH=/tmp
fi

# symmetric-run exits 0 if Ray never starts, so the job marks its own success. It runs on the
# first node, as this script does.
marker=$(mktemp)
trap 'rm -f "$marker"' EXIT
# shellcheck disable=SC2016
srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" \
  ray symmetric-run --address "$address" --min-nodes "$SLURM_JOB_NUM_NODES" \
  -- env RAY_ADDRESS="$address" sh -c 'tiif-ray run "$0" && echo ok >"$1"' "$job" "$marker"
[ -s "$marker" ]
