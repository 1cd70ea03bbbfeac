"""The printed router, with the real HAProxy, on loopback addresses of its own. Only its DNS is a stand-in."""

import random
import socket
import socketserver
import struct
import subprocess
import threading
from contextlib import ExitStack, suppress

import psutil

from launcher.server.site import free_port
from support.commands import eventually, request
from support.rigs import require_rig


class NameServer(socketserver.UDPServer):
    """Answers every question for IPv4 addresses with `addresses`, in a new order each time."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.addresses = []

    def finish_request(self, received, client):
        query, connection = received
        question = query[12 : query.index(0, 12) + 5]
        addresses = random.sample(self.addresses, len(self.addresses)) if question[-3] == 1 else []
        head = query[:2] + struct.pack(">5H", 0x8180, 1, len(addresses), 0, 0)
        records = [struct.pack(">3HIH", 0xC00C, 1, 1, 1, 4) + socket.inet_aton(each) for each in addresses]
        connection.sendto(head + question + b"".join(records), client)


class Routers(ExitStack):
    """A replica listens on `replica_address(number)` and `port`, and is then given to `find`."""

    def __init__(self, manifests, folder):
        require_rig("haproxy")
        super().__init__()
        self.port, self._status_port = free_port(), free_port()
        self._network = f"127.{random.randrange(1, 255)}.{random.randrange(255)}"
        self._folder = folder
        self._names = self.enter_context(NameServer())
        threading.Thread(target=self._names.serve_forever, args=(0.02,), daemon=True).start()
        self.callback(self._names.shutdown)
        (workload,) = [each for each in manifests if each["kind"] == "StatefulSet"]
        (container,) = workload["spec"]["template"]["spec"]["containers"]
        self._variables = {each["name"]: each.get("value") for each in container["env"]}
        self._variables |= {"PORT": self.port, "STATUS_PORT": self._status_port, "PEER_PORT": free_port()}
        (files,) = [each["data"] for each in manifests if "router.cfg" in each.get("data", ())]
        name_server = f"nameserver test 127.0.0.1:{self._names.server_address[1]}"
        for name, text in files.items():
            (folder / name).write_text(text.replace("parse-resolv-conf", name_server))
        self.processes = {}
        self.urls = [f"http://{self._address(number)}:{self.port}" for number in range(2)]

    def _address(self, router):
        return f"{self._network}.{1 + router}"

    def replica_address(self, number):
        return f"{self._network}.{10 + number}"

    def find(self, *numbers):
        """Put these replicas, and no others, into DNS."""
        self._names.addresses = list(map(self.replica_address, numbers))

    def start(self, *routers):
        for router in routers:
            address = self._address(router)
            own = {
                "POD": address,
                "ADDRESS": address,
                "OTHER_POD": self._address(1 - router),
                "DOMAIN": "test",
            }
            variables = {name: str(value) for name, value in (self._variables | own).items()}
            with open(self._folder / f"{router}.log", "w") as log:
                command = ["sh", self._folder / "router.sh"]
                process = subprocess.Popen(command, env=variables, stdout=log, stderr=log)
            self.processes[router] = self.enter_context(process)
            self.callback(_kill, process)
        for router in routers:
            self.wait_for(len(self._names.addresses), router)

    def wait_for(self, replicas, router=0):
        """Wait until a router takes this many replicas to be ready."""
        line = f'haproxy_backend_active_servers{{proxy="replicas"}} {replicas}\n'

        def is_so():
            assert self.processes[router].poll() is None, self.log
            with suppress(OSError):
                return line in request(f"http://{self._address(router)}:{self._status_port}/metrics").text

        eventually(is_so)

    @property
    def log(self):
        return "".join(path.read_text() for path in self._folder.glob("*.log"))


def _kill(process):
    """Kill HAProxy, which ends the script that waits for it."""
    with suppress(psutil.Error):
        if process.poll() is None:
            for child in psutil.Process(process.pid).children():
                child.kill()
