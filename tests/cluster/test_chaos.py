"""Seeded faults against a server on four hosts, while eight clients stream from it.

Each host is a network namespace with a cable to each of two switches, and runs a real sshd or a node.
CHAOS_FAULTS, CHAOS_SEED and CHAOS_SPLIT choose another run, and `pytest -s` shows what happened.
"""

import itertools
import json
import os
import random
import re
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPException

import numpy as np
import pytest
from hosts import PATH, PROGRAMS, Namespace, TwoHosts, eventually, require_namespaces
from nodes import Installed, Node, weights_read
from safetensors.numpy import save_file
from serving import serving

pytestmark = pytest.mark.full

FAULTS, SEED = int(os.environ.get("CHAOS_FAULTS", 0)), int(os.environ.get("CHAOS_SEED", 1))
KINDS, PHASES = ["kill", "replace", "freeze", "cut", "partition"], ["load", "prompt", "decode"]
PAIRED_KINDS = ["kill", "leader", "freeze", "cut", "partition"]  # a new leader would serve replaced weights
HOSTS, CLIENTS, TIMEOUT, PATIENCE = 4, 8, 1, 120
SWITCHES = ["red", "blue"]
LEAST_SHARD_BYTES = 1_500_000  # a layer

# Large enough to be caught loading. Its tokenizer writes each token's id.
CONFIG = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": 16384,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
}


def write_weights(folder, seed):
    """Takes the place of any that are there, as a new download does."""
    chance, hidden = np.random.default_rng(seed), CONFIG["hidden_size"]
    wide, vocabulary = CONFIG["intermediate_size"], CONFIG["vocab_size"]
    layer = {f"self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"}
    layer |= {"mlp.gate_proj": (wide, hidden), "mlp.up_proj": (wide, hidden), "mlp.down_proj": (hidden, wide)}
    layer |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    shapes = {
        "model.embed_tokens": (vocabulary, hidden),
        "model.norm": (hidden,),
        "lm_head": (vocabulary, hidden),
    }
    shapes |= {
        f"model.layers.{i}.{name}": shape
        for i in range(CONFIG["num_hidden_layers"])
        for name, shape in layer.items()
    }
    weights = {
        f"{name}.weight": np.float16(
            chance.standard_normal(shape, np.float32) * shape[-1] ** -0.5 + (len(shape) == 1)
        )
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


def write_model(folder):
    from tokenizers import Tokenizer, decoders, models

    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    tokenizer = Tokenizer(models.BPE({f"\u0120{token}": token for token in range(CONFIG["vocab_size"])}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    write_weights(folder, 0)
    return folder


def address(host, switch):
    return f"10.80.{SWITCHES.index(switch)}.{host + 1}"


class Cluster:
    def __init__(self, stack, folder):
        self.folder, self.nodes, self.daemons = folder, [], set()
        self.room, *self.hosts = [stack.enter_context(closing(Namespace())) for _ in range(HOSTS + 1)]
        for switch in SWITCHES:
            self.room.ip(f"link add {switch} up type bridge mcast_snooping 0")
            for number, host in enumerate(self.hosts):
                self.room.join(f"{switch}{number}", host, switch, f"up master {switch}")
                host.shell(
                    f"ip address add {address(number, switch)}/24 dev {switch}; ip link set {switch} up"
                )
                host.ip("link set lo up")
        eventually(lambda: self.room.shell("bridge link").count("forwarding") == HOSTS * len(SWITCHES))
        self.model = write_model(folder / "model")

    @contextmanager
    def serving_over_ssh(self, flags):
        folder = self.folder
        TwoHosts.write_settings(folder)
        self.daemons = {host.start_sshd(folder).pid for host in self.hosts[1:]}
        ips = [[address(host, switch) for switch in SWITCHES] for host in range(HOSTS)]
        listed = [{"ssh": each[0], "ips": each} for each in ips]
        (folder / "hosts.json").write_text(
            json.dumps({"envs": [f"YOKE_CACHE={folder}/cache"], "hosts": listed})
        )
        environment = os.environ | {"PATH": f"{folder}/bin:{PATH}"}
        flags = [*flags, "--hostfile", folder / "hosts.json"]
        with serving(self.model, *flags, disk_cache=True, env=environment) as server:
            yield server

    @contextmanager
    def serving_on_nodes(self, flags):
        for number, host in enumerate(self.hosts):
            self.nodes.append(Node(self.folder, f"host{number}", host.enter, ["--no-discovery"]).start())
        for node in self.nodes[1:]:
            node.pair(self.nodes[0])
        # Reading the disk cache would count as reading weights. The faults over ssh have it.
        server = Installed(self.nodes[0], self.model, *flags, "--hosts", "all", "--no-disk-cache")
        eventually(lambda: [rank["state"] for rank in ranks_of(server)] == ["ready"] * HOSTS, PATIENCE)
        yield server
        self.nodes[0].yoke("server", "--uninstall")
        eventually(lambda: all(len(node.processes()) == 1 for node in self.nodes))
        for node in self.nodes:
            node.stop()

    def processes(self, host):
        return {pid: words for pid, words in self.hosts[host].processes().items() if pid not in self.daemons}

    def ranks(self, host):
        return [pid for pid, words in self.processes(host).items() if "\0server\0" in words]

    @contextmanager
    def unplugged(self, cables):
        """Packets vanish, and neither end is told."""
        self.room.shell(";".join(f"bridge link set dev {switch}{host} state 0" for host, switch in cables))
        yield
        self.room.shell(";".join(f"bridge link set dev {switch}{host} state 3" for host, switch in cables))


def ranks_of(server):
    """Gives none while there is no leader."""
    try:
        status = server.json("/status")
    except (OSError, HTTPException):
        return []
    return [
        rank | {"state": "loading"} if status["status"] == "loading" else rank for rank in status["ranks"]
    ]


def send(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def streamed(server, request, heard=lambda: None):
    with closing(server.send("/v1/completions", request | {"stream": True})) as connection:
        response, text, last = connection.getresponse(), "", None
        assert response.status == 200, response.read()
        for line in response:
            if line.startswith(b"data: {"):
                last = json.loads(line[6:])
                assert "error" not in last, last
                text += last["choices"][0]["text"]
                heard()
        assert last["choices"][0]["finish_reason"] == "length"
        return text.split()


def plans_of(server):
    """The count of ranks in each plan so far."""
    return [HOSTS, *map(int, re.findall(r"running on (\d)", server.stderr))]


class Clients:
    def __init__(self, server, requests):
        self.server, self.requests = server, requests
        self.phases, self.replies = [None] * CLIENTS, []
        self.leaders_killed = 0
        self.open, self.over = threading.Event(), False

    def work(self, client):
        chance = random.Random(client)
        while self.open.wait() and not self.over:
            number = chance.randrange(len(self.requests))
            self.phases[client], before = "prompt", len(plans_of(self.server))
            killed = self.leaders_killed
            try:
                reply = streamed(
                    self.server, self.requests[number], lambda: self.phases.__setitem__(client, "decode")
                )
            except (OSError, HTTPException, AssertionError, TypeError):
                if killed == self.leaders_killed and killed % 2 == 0:  # it is odd until there is a new leader
                    raise
                time.sleep(0.1)
                continue
            finally:
                self.phases[client] = None
            plans = plans_of(self.server)[before - 1 :]
            self.replies.append((number, reply, set(plans) == {HOSTS}))


class Chaos:
    def __init__(self, cluster, clients, futures):
        self.cluster, self.clients, self.futures = cluster, clients, futures
        self.chance, self.counts = random.Random(SEED), Counter()
        self.victims, self.bytes_read = set(), {}  # by pid; the second as each was first seen ready

    def hit(self, pids, number):
        self.victims.update(pids)
        send(pids, number)

    def check_healthy_ranks(self):
        for rank in ranks_of(self.clients.server):
            if rank["state"] == "ready" and rank["pid"] not in {*self.bytes_read, *self.victims}:
                self.bytes_read[rank["pid"]] = weights_read(rank["pid"])
                assert self.bytes_read[rank["pid"]] > LEAST_SHARD_BYTES
        for pid in self.bytes_read.keys() - self.victims:
            assert weights_read(pid) - self.bytes_read[pid] < LEAST_SHARD_BYTES / 2

    def kill_host(self, host, pids, whole_host):
        """A service manager would start the node again."""
        self.hit(pids, signal.SIGKILL)
        if whole_host and self.cluster.nodes:
            self.cluster.nodes[host].kill()
            time.sleep(TIMEOUT * self.chance.choice([0, 1]))
            self.cluster.nodes[host].start()

    def kill_leader(self, whole_host):
        """Its rank alone, with its launcher, or all of its host."""
        ranks, old = self.cluster.ranks(0), ranks_of(self.clients.server)[0]["pid"]
        self.clients.leaders_killed += 1
        self.kill_host(0, self.chance.choice([ranks, [old]]), whole_host)
        eventually(
            lambda: (
                (now := ranks_of(self.clients.server)) and now[0]["pid"] != old and now[0]["state"] == "ready"
            ),
            PATIENCE,
        )
        self.clients.leaders_killed += 1

    def states(self):
        for future in self.futures:
            assert not future.done(), future.exception()
        return [rank["state"] for rank in ranks_of(self.clients.server)]

    def gather(self):
        """Hosts are taken back between requests."""
        if self.states() != ["ready"] * HOSTS:
            self.clients.open.clear()
            eventually(lambda: self.states() == ["ready"] * HOSTS, PATIENCE)
            self.clients.open.set()

    def reach(self, phase):
        """Loading follows a kill, and is short, so that may take several."""
        while phase == "load":
            self.gather()
            self.hit(self.cluster.ranks(self.chance.randrange(1, HOSTS)), signal.SIGKILL)
            self.counts["kill", "to bring on a load"] += 1
            deadline = time.monotonic() + 5 * TIMEOUT
            while time.monotonic() < deadline:
                if "loading" in self.states()[1:]:
                    return
        eventually(lambda: set(self.states()) == {"ready"} and phase in self.clients.phases, PATIENCE)

    def fault(self, kind, phase):
        chance, cluster = self.chance, self.cluster
        host, whole_host = chance.randrange(1, HOSTS), chance.random() < 0.3
        seconds = TIMEOUT * chance.choice([0.3, 1.5, 2.5])
        self.reach(phase)
        pids = list(cluster.processes(host)) if whole_host else cluster.ranks(host)
        if kind == "replace":
            write_weights(cluster.model, chance.randrange(1, 1000))
        if kind in ("kill", "replace"):
            self.kill_host(host, pids, whole_host)
        elif kind == "leader":
            self.kill_leader(whole_host)
        elif kind == "freeze":
            self.hit(pids, signal.SIGSTOP)
            time.sleep(seconds)
            send(pids, signal.SIGCONT)
        else:
            hosts = chance.sample(range(HOSTS), 1 + (kind == "partition" and whole_host))
            switches = SWITCHES if kind == "partition" else [chance.choice(SWITCHES)]
            with cluster.unplugged(list(itertools.product(hosts, switches))):
                time.sleep(seconds)
        self.counts[kind, phase] += 1

    def run(self, count):
        """Kinds and phases both take turns, and as their counts are coprime, every pair comes up."""
        kinds = PAIRED_KINDS if self.cluster.nodes else KINDS
        for kind, phase, _ in zip(itertools.cycle(kinds), itertools.cycle(PHASES), range(count)):
            if self.cluster.nodes:
                self.check_healthy_ranks()
            self.fault(kind, phase)
            if self.chance.random() < 0.8:
                self.gather()
            time.sleep(TIMEOUT * self.chance.choice([0, 0.1, 1.1]))
        self.gather()
        if self.cluster.nodes:
            self.check_healthy_ranks()


@pytest.mark.races
@pytest.mark.parametrize(
    ("way", "split", "faults"), [("ssh", "pipeline", 6), ("ssh", "tensor", 5), ("nodes", "tensor", 7)]
)
def test_no_token_is_lost_or_repeated_and_no_process_left(tmp_path, way, split, faults):
    split = os.environ.get("CHAOS_SPLIT", split)
    require_namespaces([*PROGRAMS, "bridge"])
    chance = random.Random(SEED)
    requests = [
        {
            "prompt": [chance.randrange(256) for _ in range(chance.randrange(20, 300))],
            "max_tokens": chance.randrange(20, 100),
            "temperature": 1,
            "seed": number,
        }
        for number in range(12)
    ]
    with ExitStack() as stack:
        cluster = Cluster(stack, tmp_path)
        flags = ["--quantize", "nvfp4", "--split", split]
        flags += ["--threads", 1, "--timeout", TIMEOUT, "--restarts", 50, "--prompt-cache-size", 2]
        flags += ["--log-level", "WARNING"]
        with (
            cluster.hosts[0].entered(),
            (cluster.serving_over_ssh if way == "ssh" else cluster.serving_on_nodes)(flags) as server,
            ThreadPoolExecutor(CLIENTS) as pool,
        ):
            expected = list(pool.map(lambda request: streamed(server, request), requests))
            clients = Clients(server, requests)
            chaos = Chaos(cluster, clients, [pool.submit(clients.work, client) for client in range(CLIENTS)])
            try:
                clients.open.set()
                chaos.run(FAULTS or faults)
            finally:
                clients.over = True
                clients.open.set()
                (tmp_path / "server.log").write_text(server.stderr)
                plans = plans_of(server)
            for future in chaos.futures:
                future.result(PATIENCE)
        with suppress(AssertionError):
            eventually(lambda: not any(map(cluster.processes, range(HOSTS))), PATIENCE)
        assert [cluster.processes(host) for host in range(HOSTS)] == [{}] * HOSTS

    # A tensor split over other ranks rounds differently, so such replies need only be whole.
    equal = [
        reply == expected[number] for number, reply, whole in clients.replies if whole or split != "tensor"
    ]
    print(f"\n{dict(chaos.counts)}\nPlans by their ranks: {dict(Counter(plans))}")
    print(f"{len(clients.replies)} replies, of which {len(equal)} had to be equal and {sum(equal)} were")
    print(f"{len(chaos.bytes_read)} ranks were watched, and none that was healthy read its weights again")
    assert way == "ssh" or set(plans) == {HOSTS}
    assert len(plans) > 1 and equal and all(equal)
    assert all(len(reply) == requests[number]["max_tokens"] for number, reply, _ in clients.replies)
