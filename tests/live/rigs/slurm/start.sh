#!/bin/bash
# 4 fake nodes x 8 fake GPUs with accounting, in private net+pid+mount namespaces (only `lo` exists there).
# RUN is the folder for its state, which is wiped. Clients: ./in.sh COMMAND...
# ROOT is a debootstrap folder with another Slurm. An empty SCHED gives Slurm's default scheduling intervals.
# With MIG set, n4 has four whole GPUs and four MIG slices, and no shards.
set -euo pipefail
HERE=$(dirname "$(readlink -f "$0")"); export RUN=${RUN:?set RUN to an absolute path for the state}
[ ! -e "$RUN/outer.pid" ] || { echo "already started: run stop.sh" >&2; exit 1; }
[ ! -e "$RUN" ] || [ -e "$RUN/.slurm-test" ] || { echo "$RUN is not ours" >&2; exit 1; }
rm -rf "$RUN"; mkdir -p "$RUN"; touch "$RUN/.slurm-test"; cp "$HERE/inner.sh" "$HERE/../../../../deploy/slurm/job_submit.lua" "$RUN/"
export ROOT=${ROOT:-/}; echo "$ROOT" > "$RUN/root"
setsid unshare --net --pid --mount --fork --kill-child bash -ec '
  mount -t proc proc "$ROOT/proc"
  if [ "$ROOT" != / ]; then
    mount --rbind /dev "$ROOT/dev"; mount --rbind /sys "$ROOT/sys"; mount -t tmpfs tmpfs "$ROOT/tmp"
    mkdir -p "$ROOT$RUN"; mount --bind "$RUN" "$ROOT$RUN"
  fi
  exec chroot "$ROOT" env -i PATH=/usr/sbin:/usr/bin RUN="$RUN" ${SCHED+SCHED="$SCHED"} ${MIG+MIG=1} bash "$RUN/inner.sh"
' </dev/null >"$RUN/inner.log" 2>&1 &
echo $! > "$RUN/outer.pid"
for _ in $(seq 1800); do
  [ -e "$RUN/ready" ] && { echo "slurm ready"; exit 0; }
  kill -0 "$(cat "$RUN/outer.pid")" 2>/dev/null || break; sleep 0.1
done
tail -20 "$RUN/inner.log" >&2; "$HERE/stop.sh"; exit 1
