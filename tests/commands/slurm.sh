# shellcheck shell=bash
# Starts munge and a Slurm of one node on loopback. Sourced in a sandbox, whose end is theirs too.
state=/run/slurm-test
mkdir -m 755 "$state" "$state/controller" "$state/node"
export SLURM_CONF=$state/slurm.conf
cat >"$SLURM_CONF" <<EOF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state/munge
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/controller.pid
SlurmdPidFile=$state/node.pid
SlurmctldLogFile=$PWD/slurmctld.log
SlurmdLogFile=$PWD/slurmd.log
ProctrackType=proctrack/linuxproc
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=node NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=node Default=YES
EOF

ip address add 127.0.0.2/8 dev lo # with 127.0.0.1 alone, getaddrinfo() tells Slurm that there is no IPv4
mungekey --create --keyfile "$state/key"
munged --key-file "$state/key" --socket "$state/munge" --pid-file "$state/munge.pid" \
    --log-file "$state/munge.log" --seed-file "$state/seed" --origin 127.0.0.1
slurmctld
slurmd -N node
timeout 60 sh -c 'until sinfo --noheader --format %t | grep -qx idle; do sleep 0.1; done'
