#!/usr/bin/env bash
# slurm.sh COMMAND...: runs a command beside a one-node Slurm on loopback, and stops that Slurm afterwards.
#
# Jobs don't inherit SLURM_CONF from Snakemake's plugin, so the config has to stand at Slurm's default path. This
# script therefore runs in mount, process and host-name namespaces of its own. An installed Slurm keeps its files and
# its daemons, and nothing outlives the script. It needs root and Debian's slurmctld, slurmd, slurm-client and munge.
set -euo pipefail

if [ -z "${SLURM_TEST_FOLDER:-}" ]; then
    SLURM_TEST_FOLDER=$(mktemp -d)
    export SLURM_TEST_FOLDER
    trap 'rm -rf "$SLURM_TEST_FOLDER"' EXIT
    unshare --mount --uts --pid --fork --kill-child --mount-proc "$0" "$@"
    exit
fi

folder=$SLURM_TEST_FOLDER
unset "${!SLURM_@}" "${!SBATCH_@}" "${!SRUN_@}"
hostname localhost
mount -t tmpfs none /etc/slurm
chmod 755 "$folder"
mkdir "$folder"/{state,spool,bin}
read -r controller node < <(python3 -c '
import socket
probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
print(*(probe.getsockname()[1] for probe in probes))')

# The node claims more CPUs and memory than a small machine has, so that the workflow's usual requests fit.
cat > /etc/slurm/slurm.conf <<EOF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=$controller
SlurmdPort=$node
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket=$folder/munge.socket,cred_expire=5
SlurmUser=root
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
SlurmctldLogFile=$folder/slurmctld.log
SlurmdLogFile=$folder/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
MinJobAge=600
ReturnToService=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=16 RealMemory=64000
PartitionName=main Nodes=ALL Default=YES State=UP
EOF

(umask 077 && head -c 128 /dev/urandom > "$folder/munge.key")
munged --force --socket "$folder/munge.socket" --key-file "$folder/munge.key" --pid-file "$folder/munge.pid" \
    --log-file "$folder/munge.log" --seed-file "$folder/munge.seed"
slurmctld
slurmd -N localhost
for _ in $(seq 100); do
    [ "$(sinfo --noheader --format=%t 2>/dev/null)" = idle ] && break
    sleep 0.2
done
[ "$(sinfo --noheader --format=%t)" = idle ] || { cat "$folder"/slurm*.log; exit 1; }

"$@"
