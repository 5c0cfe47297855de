"""Test hosts: network namespaces on one bridge, each with a name of its own, and no way out of this machine."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support.command import BIN, Running, needs
from support.launchers import can_make_namespaces


class Network:
    def __init__(self, stack, count):
        self._stack = stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.names = [f"node{number}" for number in range(count)]
        self.addresses = [f"10.77.0.{number + 1}" for number in range(count)]
        lines = ["127.0.0.1 localhost", *map(" ".join, zip(self.addresses, self.names, strict=True))]
        (self.folder / "hosts").write_text("\n".join(lines) + "\n")
        self._switch = self._hold()
        self._pids = [self._hold() for _ in range(count)]
        wiring = ["link add bridge0 type bridge", "link set bridge0 up"]
        for number, pid in enumerate(self._pids):
            wiring += [f"link add port{number} type veth peer name eth0 netns {pid}"]
            wiring += [f"link set port{number} master bridge0 up"]
        self._run(_enter(self._switch), "ip", "-batch", "-", text="\n".join(wiring))
        for number, (name, address) in enumerate(zip(self.names, self.addresses, strict=True)):
            setup = f"ip link set lo up && ip address add {address}/24 dev eth0 && ip link set eth0 up"
            naming = f"hostname {name} && mount --bind {self.folder}/hosts /etc/hosts"
            self._run(self.on(number), "sh", "-c", f"{setup} && {naming}")

    def on(self, number):
        """The prefix that runs a command on this host."""
        return _enter(self._pids[number])

    def corrupt(self, sender, receiver):
        """Overwrites a byte of every long packet. veth does not verify checksums, so TCP delivers it."""
        self._rule(sender, receiver, "meta l4proto tcp meta length gt 1200 @th,8000,8 set 0x7e")

    def drop(self, sender, receiver):
        """Loses every long packet, so that the job starts and then hangs."""
        self._rule(sender, receiver, "meta length gt 1200 drop")

    def throttle(self, sender, receiver=None, rate="40mbit"):
        """Limits what a host sends: to one other host, or to all."""
        needs(shutil.which("tc"), "tc, of iproute2")
        target = "0.0.0.0/0" if receiver is None else self.addresses[receiver]
        shaping = [
            "qdisc add dev eth0 root handle 1: htb",
            f"class add dev eth0 parent 1: classid 1:1 htb rate {rate} quantum 60000",
            f"filter add dev eth0 parent 1: protocol ip u32 match ip dst {target} flowid 1:1",
        ]
        self._run(self.on(sender), "tc", "-batch", "-", text="\n".join(shaping))

    def ssh_folder(self):
        """A folder for PATH, with an `ssh` that enters the named host and nothing else."""
        cases = "".join(f'{name}) exec {" ".join(self.on(n))} bash -c "$2";;\n' for n, name in enumerate(self.names))
        skip = 'while :; do case "$1" in -o) shift 2;; -*) shift;; *) break;; esac; done'
        script = self.folder / "ssh"
        script.write_text(f'#!/bin/sh\n{skip}\ncase "$1" in\n{cases}esac\necho "ssh: no host $1" >&2; exit 255\n')
        script.chmod(0o755)
        return self.folder

    def _rule(self, sender, receiver, action):
        needs(shutil.which("nft"), "nftables")
        rule = f"ip saddr {self.addresses[sender]} {action}"
        table = f"table ip faults {{ chain arriving {{ type filter hook prerouting priority 0; {rule}; }}; }}"
        self._run(self.on(receiver), "nft", "-f", "-", text=table)

    def _hold(self):
        """A process that keeps new namespaces alive until its input closes."""
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; read _"]
        holder = self._stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        holder.stdout.readline()
        return holder.pid

    def _run(self, prefix, *command, text=""):
        subprocess.run([*prefix, *command], input=text + "\n", text=True, check=True)


def _enter(pid):
    return [shutil.which("nsenter"), "--target", str(pid), "--net", "--uts", "--mount"]


@contextmanager
def network(count):
    needs(can_make_namespaces(), "network namespaces (root, util-linux and iproute2)")
    with ExitStack() as stack:
        yield Network(stack, count)


def through_hostfile(hosts, command, *args):
    entries = [{"ssh": name, "ips": [address]} for name, address in zip(hosts.names, hosts.addresses, strict=True)]
    (path := hosts.folder / "hosts.json").write_text("\ufeff" + json.dumps(entries), encoding="utf-8")
    env = {"PATH": f"{hosts.ssh_folder()}{os.pathsep}{os.environ['PATH']}"}
    return Running(command, "--hostfile", path, *args, env=env)


def on_each_host(hosts, *args, torchrun=False):
    """gloo, with one rank a host. Returns each host's result."""
    size, master = len(hosts.names), hosts.addresses[0]
    jobs = []
    for rank in range(size):
        env = {"GLOO_SOCKET_IFNAME": "eth0"}
        if torchrun:
            flags = [f"--nnodes={size}", f"--node-rank={rank}", f"--master-addr={master}", "--nproc-per-node=1"]
            jobs.append(Running(*args, launcher=[*hosts.on(rank), BIN / "torchrun", *flags], python=None, env=env))
        else:
            env |= {"RANK": str(rank), "WORLD_SIZE": str(size), "MASTER_ADDR": master, "MASTER_PORT": "29500"}
            jobs.append(Running(*args, launcher=hosts.on(rank), env=env))
    return [job.wait() for job in jobs]
