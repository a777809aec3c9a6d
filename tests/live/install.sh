#!/usr/bin/env bash
# Installs the programs that tests/live starts. It does nothing if they are all there.
set -euo pipefail
cd "$(dirname "$0")/../.."

packages=(slurmctld slurmd slurmdbd slurm-client munge mariadb-server prometheus postgresql iproute2 procps openssl)
if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
  # The tests start their own copies, so the packages must start none.
  if [ ! -e /usr/sbin/policy-rc.d ]; then
    printf '#!/bin/sh\nexit 101\n' | install /dev/stdin /usr/sbin/policy-rc.d
    trap 'rm /usr/sbin/policy-rc.d' EXIT
  fi
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}" >/dev/null
fi

if [ ! -x .venv/kubernetes/bin/helm ]; then
  command -v micromamba >/dev/null || { echo "Install micromamba, which fetches Kubernetes from conda-forge." >&2; exit 1; }
  micromamba create -y -q -p "$PWD/.venv/kubernetes" -c conda-forge kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd \
    kubernetes-helm=4.2
fi
