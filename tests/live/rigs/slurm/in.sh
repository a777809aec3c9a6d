#!/bin/bash
# Run a command inside the test cluster's namespaces. AS=alice|bob|planner picks a test user.
RUN=${RUN:?set RUN to an absolute path for the state}
read -r ROOT < "$RUN/root" && read -r OUTER < "$RUN/outer.pid" && P=$(pgrep -P "$OUTER") || exit 1
exec nsenter -t "$P" -n -p -m chroot "$ROOT" env -i -C "$RUN/home" PATH=/usr/sbin:/usr/bin \
  ${SLURM_TIME_FORMAT:+"SLURM_TIME_FORMAT=$SLURM_TIME_FORMAT"} ${SLURM_BITSTR_LEN:+"SLURM_BITSTR_LEN=$SLURM_BITSTR_LEN"} \
  ${AS:+setpriv --reuid=$AS --regid=100 --clear-groups} "$@"
