"""A real Slurm of one node, on the loopback address, with its own key and state."""

import os
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

# A job in `urgent` takes the node: one in `requeued` is then queued again by Slurm, and one in `cancelled` ends.
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthType=auth/munge
AuthInfo=socket={folder}/munge,cred_expire=5
SlurmUser=root
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=requeued Nodes=ALL Default=YES PriorityTier=1 PreemptMode=REQUEUE
PartitionName=cancelled Nodes=ALL PriorityTier=1 PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def one_node_slurm():
    """It gives the environment in which Slurm's commands reach it."""
    with tempfile.TemporaryDirectory() as name, ExitStack() as daemons:
        folder, host = Path(name), socket.gethostname().partition(".")[0]
        ports = [free_port(), free_port()]
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, host=host, ports=ports))
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(os.urandom(64))
        variables = {"SLURM_CONF": str(folder / "slurm.conf")}

        def start(*command):
            process = daemons.enter_context(subprocess.Popen(command, env=os.environ | variables))
            daemons.callback(process.terminate)

        def ask(*command):
            return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True).stdout

        files = [f"--{kind}-file={folder}/{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        wait_until((folder / "munge").exists, 20)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_until(lambda: "idle" in ask("sinfo", "--noheader", "--format=%T").split(), 60)
        try:
            yield variables
        finally:
            ask("scancel", "--me")
            wait_until(lambda: not ask("squeue", "--noheader"), 60)
