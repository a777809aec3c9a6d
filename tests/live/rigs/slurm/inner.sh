#!/bin/bash
# PID 1 of the namespace; started by start.sh. When it dies the kernel ends every daemon and job.
set -euo pipefail; cd "$RUN"
until_ok() { for _ in $(seq 900); do "$@" >/dev/null 2>&1 && return; sleep 0.1; done; echo "timeout: $*"; exit 1; }
ip link set lo up
ip addr add 127.0.0.2/8 dev lo   # getaddrinfo(AI_ADDRCONFIG) wants one address other than 127.0.0.1
mkdir -p etc state spool log dev db; mkdir -m 1777 home
# Test users, /run and /etc/slurm exist in this mount namespace only.
{ cat /etc/passwd; i=4001; for u in alice bob planner; do echo "$u:x:$i:100::$RUN/home:/bin/bash"; i=$((i+1)); done; } > passwd
echo "127.0.0.1 localhost $(uname -n)" > hosts
[ -e /etc/hosts ] || touch /etc/hosts   # a debootstrap folder has none
mount --bind passwd /etc/passwd; mount --bind hosts /etc/hosts; mount --bind etc /etc/slurm
mount -t tmpfs -o mode=755 tmpfs /run; mkdir /run/munge
cp job_submit.lua etc/
for i in 0 1 2 3 4 5 6 7; do mknod dev/gpu$i c 1 3; done   # clones of /dev/null
cat > etc/slurm.conf <<E
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
SlurmdUser=root
AuthType=auth/munge
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation=$RUN/state
SlurmdSpoolDir=$RUN/spool/%n
SlurmctldPidFile=$RUN/slurmctld.pid
SlurmdPidFile=$RUN/slurmd-%n.pid
SlurmctldLogFile=$RUN/log/slurmctld.log
SlurmdLogFile=$RUN/log/slurmd-%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
ReturnToService=1
KillWait=2
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1000
SchedulerType=sched/backfill
${SCHED-SchedulerParameters=sched_interval=1,bf_interval=2,batch_sched_delay=0}
MaxArraySize=20001
MaxJobCount=50000
MessageTimeout=4
PriorityType=priority/multifactor
PreemptType=preempt/qos
PreemptMode=REQUEUE
JobSubmitPlugins=lua
GresTypes=gpu,shard
AccountingStorageEnforce=limits,qos
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStorageTRES=gres/gpu,gres/gpu:a100,gres/gpu:h100
AccountingStoreFlags=job_comment
NodeName=n[1-2] NodeHostname=localhost NodeAddr=127.0.0.1 Port=1700[1-2] Sockets=2 CoresPerSocket=32 ThreadsPerCore=1 RealMemory=512000 Gres=gpu:a100:8,shard:16 Features=a100
NodeName=n[3-4] NodeHostname=localhost NodeAddr=127.0.0.1 Port=1700[3-4] Sockets=2 CoresPerSocket=32 ThreadsPerCore=1 RealMemory=512000 Gres=gpu:h100:8,shard:16 Features=h100
PartitionName=gpu Nodes=n[1-4] Default=YES MaxTime=INFINITE State=UP
PartitionName=planned Nodes=n[1-4] MaxTime=INFINITE State=UP
E
sed -i 's/Port=1700\[\([0-9]\)-\([0-9]\)\]/Port=[1700\1-1700\2]/' etc/slurm.conf
cat > etc/gres.conf <<E
AutoDetect=off
NodeName=n[1-2] Name=gpu Type=a100 File=$RUN/dev/gpu[0-7]
NodeName=n[3-4] Name=gpu Type=h100 File=$RUN/dev/gpu[0-7]
NodeName=n[1-4] Name=shard Count=16
E
if [ -n "${MIG-}" ]; then
  sed -i '/^NodeName=n\[3-4\]/{s/n\[3-4\]/n3/; s/\[17003-17004\]/17003/; p; s/n3/n4/; s/17003/17004/; s/h100:8,shard:16/h100:4,gpu:h100_3g.40gb:4/}
    s|^AccountingStorageTRES=.*|&,gres/gpu:h100_3g.40gb,gres/shard|' etc/slurm.conf
  sed -i 's/n\[3-4\]/n3/; s/n\[1-4\]/n[1-3]/' etc/gres.conf
  echo "NodeName=n4 Name=gpu Type=h100 File=$RUN/dev/gpu[0-3]" >> etc/gres.conf
  echo "NodeName=n4 Name=gpu Type=h100_3g.40gb File=$RUN/dev/gpu[4-7]" >> etc/gres.conf
fi
case $(sinfo -V) in *" 22."*) ;; *) echo CgroupPlugin=disabled > etc/cgroup.conf;; esac
cat > etc/slurmdbd.conf <<E
AuthType=auth/munge
DbdHost=localhost
DbdAddr=127.0.0.1
SlurmUser=root
PidFile=$RUN/slurmdbd.pid
LogFile=$RUN/log/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort=13306
StorageUser=slurm
StoragePass=test-only
StorageLoc=slurm_acct_db
E
chmod 600 etc/slurmdbd.conf
mungekey -c -k "$RUN/munge.key"
munged -F --key-file="$RUN/munge.key" --log-file="$RUN/log/munged.log" --seed-file="$RUN/munge.seed" --pid-file=/run/munge/pid >log/munged.out 2>&1 &
mariadb-install-db --no-defaults --user=root --tmpdir="$RUN/spool" --datadir="$RUN/db" --skip-test-db --innodb-log-file-size=16M >log/db-install.log 2>&1
echo "CREATE USER slurm@'127.0.0.1' IDENTIFIED BY 'test-only'; GRANT ALL ON slurm_acct_db.* TO slurm@'127.0.0.1';" | sed 's/; /;\n/' > init.sql
mariadbd --no-defaults --user=root --tmpdir="$RUN/spool" --datadir="$RUN/db" --socket="$RUN/db.sock" --bind-address=127.0.0.1 --port=13306 --skip-name-resolve \
  --innodb-log-file-size=16M --innodb-flush-log-at-trx-commit=0 --init-file="$RUN/init.sql" >log/db.log 2>&1 &
until_ok mariadb-admin --no-defaults -S "$RUN/db.sock" ping; until_ok munge -n; echo "db up ${SECONDS}s"
LD_LIBRARY_PATH=/opt/libmariadb slurmdbd -D >log/slurmdbd.out 2>&1 &
until_ok sacctmgr -n list cluster
sacctmgr -i add cluster test; sacctmgr -i add account vision,nlp
sacctmgr -i add user alice account=vision; sacctmgr -i add user bob account=nlp
sacctmgr -i add user planner account=nlp adminlevel=operator; echo "dbd up ${SECONDS}s"
slurmctld -D >log/slurmctld.out 2>&1 &
until_ok sh -c 'scontrol ping | grep -q UP'
for n in n1 n2 n3 n4; do mkdir -p spool/$n; slurmd -D -N $n >log/slurmd-$n.out 2>&1 & done
until_ok sh -c '[ "$(sinfo -h -N -p gpu -o %t | grep -cx idle)" = 4 ]'
echo "nodes up ${SECONDS}s"; touch ready
while :; do sleep 3600 & wait $!; done
