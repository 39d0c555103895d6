#!/usr/bin/env bash
# Uploads cluster/study.yaml to the head, then runs `ray submit`, which by itself uploads only the script.
# Run it from the checkout:
#
#   cluster/submit.sh cluster/a100.yaml raybench/run_stage2.py [FLAGS OF `raybench run`]
set -euo pipefail
if [ ! -f "${1:-}" ] || [ ! -f "${2:-}" ] || [ ! -f cluster/study.yaml ]; then
  echo "Usage, from the checkout: cluster/submit.sh CLUSTER_FILE STAGE_SCRIPT [FLAGS OF \`raybench run\`]" >&2
  exit 2
fi
cluster_file=$1 stage_script=$2
shift 2
[ "${1:-}" != -- ] || shift

# `ray submit` joins its arguments with spaces and passes them to the head's shell.
quoted_flags=()
for flag in "$@"; do quoted_flags+=("$(printf %q "$flag")"); done

ray rsync-up "$cluster_file" cluster/study.yaml study.yaml
exec ray submit "$cluster_file" "$stage_script" -- ${quoted_flags[@]+"${quoted_flags[@]}"}
