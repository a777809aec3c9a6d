#!/bin/bash
# 4 fake nodes x 8 fake GPUs with accounting, in private net+pid+mount namespaces (only `lo` exists there).
# RUN is the folder for its state, which is wiped. Clients: ./in.sh COMMAND...
set -euo pipefail
HERE=$(dirname "$(readlink -f "$0")"); export RUN=${RUN:?set RUN to an absolute path for the state}
[ ! -e "$RUN/outer.pid" ] || { echo "already started: run stop.sh" >&2; exit 1; }
[ ! -e "$RUN" ] || [ -e "$RUN/.slurm-test" ] || { echo "$RUN is not ours" >&2; exit 1; }
rm -rf "$RUN"; mkdir -p "$RUN"; touch "$RUN/.slurm-test"; cp "$HERE/inner.sh" "$HERE/../../../../deploy/slurm/job_submit.lua" "$RUN/"
setsid unshare --net --pid --mount --fork --kill-child --mount-proc \
  env -i PATH=/usr/sbin:/usr/bin RUN="$RUN" bash "$RUN/inner.sh" </dev/null >"$RUN/inner.log" 2>&1 &
echo $! > "$RUN/outer.pid"
for _ in $(seq 1800); do
  [ -e "$RUN/ready" ] && { echo "slurm ready"; exit 0; }
  kill -0 "$(cat "$RUN/outer.pid")" 2>/dev/null || break; sleep 0.1
done
tail -20 "$RUN/inner.log" >&2; "$HERE/stop.sh"; exit 1
