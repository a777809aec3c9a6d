#!/usr/bin/env bash
# Installs Debian 13, with its Slurm 24.11, into the folder given. It does nothing if that has been done.
set -euo pipefail
root=${1:?name a folder}
[ ! -e "$root/opt/libmariadb/libmariadb.so.3" ] || exit 0

if ! command -v debootstrap >/dev/null; then
  apt-get update -qq
  apt-get install -y -qq debootstrap >/dev/null
fi
packages=slurmctld,slurmd,slurmdbd,slurm-client,munge,mariadb-server,iproute2,procps
debootstrap --variant=minbase --include="$packages" trixie "$root" >/dev/null

# Its slurmdbd dies with its own MariaDB client library, so the rig gives it this machine's.
install -D /usr/lib/*/libmariadb.so.3 "$root/opt/libmariadb/libmariadb.so.3"
