"""Real Kubernetes, in a network with no way out: an API server alone, or a whole cluster of one node.

The thread that starts either is in that network too, so it reaches pods and Services by their addresses.
By hand, as root, this runs a command beside a cluster that has the product's image:

    PYTHONPATH=tests .venv/bin/python -m support.cluster bash
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest
from filelock import FileLock

from support.commands import CACHE, TIMEOUT, eventually
from support.product_image import IMAGE, build_image, inspect
from support.rigs import podman_store, private_network, require_rig, sh

KUBERNETES = CACHE / "kubernetes/bin"
NODE_ADDRESS = "10.88.0.1"  # Pods reach a server that listens here.
NODE_CORES = 4
SERVICES = "10.96.0.0/24"
NAMESPACE = "test"  # It enforces the restricted level.
PAUSE_IMAGE = "localhost/pause:1"
IMAGE_STORE = CACHE / "containerd"  # kept between runs, since an import takes longer than the cluster's start
CONTROL_PLANE = [KUBERNETES / name for name in ("etcd", "kube-apiserver", "kubectl")]
NODE_PROGRAMS = [
    *(KUBERNETES / name for name in ("kube-controller-manager", "kube-scheduler", "kubelet", "kube-proxy")),
    KUBERNETES / "coredns",
    *("containerd", "ctr", "runc", "catatonit", "iptables", "conntrack", "/usr/lib/cni/bridge"),
]
COREFILE = """cluster.local {{
    bind {address}
    kubernetes cluster.local {{
        kubeconfig {folder}/kubeconfig
    }}
}}
"""


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.variables = {
            "PATH": f"{KUBERNETES}:{os.environ['PATH']}",
            "KUBECONFIG": str(folder / "kubeconfig"),
            "KUBECACHEDIR": str(folder / "kubectl-cache"),
            "no_proxy": "*",
            "NO_PROXY": "*",
        }
        self.node = None  # the process that all pods descend from

    def run(self, *arguments, **options):
        """Run kubectl, which may fail."""
        command = ["kubectl", *map(str, arguments)]
        env = os.environ | self.variables
        return subprocess.run(command, capture_output=True, text=True, env=env, timeout=TIMEOUT, **options)

    def kubectl(self, *arguments, **options):
        """Run kubectl, which must succeed, and return its output."""
        result = self.run(*arguments, **options)
        assert result.returncode == 0, f"{result.stdout}{result.stderr}\n{self.describe()}"
        return result.stdout

    def get(self, *arguments):
        found = json.loads(self.kubectl("get", *arguments, "--output=json"))
        return found.get("items", found)

    def apply(self, text):
        self.kubectl("apply", "--warnings-as-errors", "-f", "-", input=text)

    def set_secret(self, name, values):
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": values}
        self.apply(json.dumps(secret))

    def wait_for_rollout(self, workload):
        self.kubectl(
            "rollout", "status", workload if "/" in workload else f"deployment/{workload}", "--timeout=300s"
        )

    def url(self, service):
        """With the Service's address, since only pods use the cluster's DNS."""
        spec = self.get("service", service)["spec"]
        return f"http://{spec['clusterIP']}:{spec['ports'][0]['port']}"

    def offer_volume(self, name, folder, access, with_claim=True):
        """A folder of the node as a volume. Without a claim of ours, it waits for a printed one."""
        common = {"accessModes": [access], "storageClassName": ""}
        volume = {**common, "capacity": {"storage": "100Gi"}, "hostPath": {"path": str(folder)}}
        claim = {**common, "volumeName": name, "resources": {"requests": {"storage": "1Gi"}}}
        specs = {"PersistentVolume": volume} | ({"PersistentVolumeClaim": claim} if with_claim else {})
        for kind, spec in specs.items():
            document = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
            self.apply(json.dumps(document))

    def processes(self, pod):
        descendants = psutil.Process(self.node.pid).children(recursive=True)
        first = min(
            (each for each in descendants if _variables_of(each).get("HOSTNAME") == pod),
            key=psutil.Process.create_time,
        )
        return [first, *first.children(recursive=True)]

    def describe(self):
        """What to read when a test fails."""
        logs = (
            "logs",
            "--selector=app.kubernetes.io/name",
            "--all-containers",
            "--ignore-errors",
            "--prefix",
        )
        commands = [("get", "pods"), ("events", "--types=Warning"), logs]
        return "\n".join(self.run(*command).stdout[-4000:] for command in commands)


def _variables_of(process):
    try:
        return process.environ()
    except psutil.Error:
        return {}


@pytest.fixture(scope="module")
def api_server(tmp_path_factory):
    """Yields kubectl, for an API server with no node."""
    with api_server_running(tmp_path_factory.mktemp("logs")) as started:
        yield started.run


@pytest.fixture(scope="module")
def node(image, tmp_path_factory):
    """A whole cluster, whose node has the product's image."""
    with cluster_running(tmp_path_factory.mktemp("logs")) as started:
        yield started


@contextmanager
def api_server_running(logs):
    require_rig(*CONTROL_PLANE, "openssl", "ip", "setpriv")
    # Sockets live in this folder, so its path must be short.
    with tempfile.TemporaryDirectory(prefix="k8s-") as name, private_network(), ExitStack() as stack:
        folder = Path(name)
        (folder / "logs").symlink_to(logs)
        cluster = Cluster(folder)
        _make_bridge()
        _make_credentials(folder)
        etcd = f"--data-dir={folder}/etcd --unsafe-no-fsync"
        server = f"""--etcd-servers=http://127.0.0.1:2379 --bind-address={NODE_ADDRESS} --advertise-address={NODE_ADDRESS}
            --cert-dir={folder} --token-auth-file={folder}/tokens.csv --authorization-mode=RBAC
            --service-cluster-ip-range={SERVICES} --kubelet-preferred-address-types=InternalIP
            --service-account-issuer=https://localhost --service-account-key-file={folder}/accounts.key
            --service-account-signing-key-file={folder}/accounts.key"""
        stack.enter_context(_component(cluster, "etcd", etcd))
        stack.enter_context(_component(cluster, "kube-apiserver", server))
        eventually(lambda: cluster.run("get", "--raw=/readyz").returncode == 0, timeout=180)
        cluster.kubectl("create", "namespace", NAMESPACE)
        levels = (f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
        cluster.kubectl("label", "namespace", NAMESPACE, *levels)
        cluster.kubectl("create", "serviceaccount", "default")
        yield cluster


@contextmanager
def cluster_running(logs):
    require_rig(*NODE_PROGRAMS)
    with FileLock(f"{IMAGE_STORE}.lock"), api_server_running(logs) as cluster, ExitStack() as stack:
        folder = cluster.folder
        client = f"--kubeconfig={folder}/kubeconfig --leader-elect=false --secure-port=0"
        controllers = f"""{client} --flex-volume-plugin-dir={folder}/plugins --root-ca-file={folder}/apiserver.crt
            --service-account-private-key-file={folder}/accounts.key"""
        stack.enter_context(_component(cluster, "kube-controller-manager", controllers))
        stack.enter_context(_component(cluster, "kube-scheduler", client))
        (folder / "Corefile").write_text(COREFILE.format(address=NODE_ADDRESS, folder=folder))
        stack.enter_context(_component(cluster, "coredns", f"-conf {folder}/Corefile"))
        stack.enter_context(_node(cluster))

        def is_ready():
            assert cluster.node.poll() is None, (logs / "node").read_text()
            return cluster.run("wait", "--for=condition=Ready", "node/node", "--timeout=2s").returncode == 0

        eventually(is_ready, timeout=180)
        _make_pause_image(folder)
        for name in (PAUSE_IMAGE, IMAGE):
            _import_image(folder, name)
        yield cluster


def _make_bridge():
    """The pods' network. It has no default route, and forwarding is a setting of this network alone."""
    # Without an address of its own, a bridge changes its address as pods come and go.
    sh("ip", "link", "add", "pods", "address", "02:00:00:00:00:01", "up", "type", "bridge")
    sh("ip", "address", "add", f"{NODE_ADDRESS}/24", "dev", "pods")
    sh("ip", "route", "add", SERVICES, "dev", "pods")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")


def _make_credentials(folder):
    """One administrator's token serves every component."""
    token = secrets.token_hex()
    sh("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    server = {"server": f"https://{NODE_ADDRESS}:6443", "certificate-authority": f"{folder}/apiserver.crt"}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [
            {"name": "test", "context": {"cluster": "test", "user": "test", "namespace": NAMESPACE}}
        ],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))


@contextmanager
def _component(cluster, name, flags):
    """Run a part of the control plane. It dies with this process."""
    command = ["setpriv", "--pdeathsig=KILL", name, *flags.split()]
    with open(cluster.folder / "logs" / name, "w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=cluster.variables)
    try:
        yield
    finally:
        process.kill()
        process.wait()


@contextmanager
def _node(cluster):
    """Run the node. It tidies up when its stdin closes, so also if this process is killed."""
    unshare = ["unshare", "--mount", "--pid", "--uts", "--fork", "--mount-proc", "--kill-child"]
    script = Path(__file__).with_name("cluster_node.sh")
    command = [*unshare, script, cluster.folder, IMAGE_STORE, NODE_ADDRESS, str(NODE_CORES)]
    with open(cluster.folder / "logs/node", "w") as log:
        options = {"stdout": log, "stderr": log, "env": cluster.variables, "start_new_session": True}
        cluster.node = subprocess.Popen(command, stdin=subprocess.PIPE, **options)
    try:
        yield
    finally:
        cluster.node.communicate()  # After Ctrl-C, Popen's `with` would not wait, and the node needs its folder.


def _make_pause_image(folder):
    if inspect(PAUSE_IMAGE, ".Id"):
        return
    context = folder / "pause"
    context.mkdir()
    shutil.copy(shutil.which("catatonit"), context)
    (context / "Containerfile").write_text(
        'FROM scratch\nCOPY catatonit /\nENTRYPOINT ["/catatonit", "-P"]\n'
    )
    sh("podman", "build", "--layers=false", "-t", PAUSE_IMAGE, context)


def _import_image(folder, name):
    """Copy an image from podman to containerd, unless it is there. containerd also lists an image by its id."""
    images = ["ctr", f"--address={folder}/containerd.sock", "--namespace=k8s.io", "images"]
    digests = dict(line.split()[0:3:2] for line in sh(*images, "list").splitlines())
    if name in digests and digests[name] == digests.get(f"sha256:{inspect(name, '.Id')}"):
        return
    with subprocess.Popen(["podman", "save", "--quiet", name], stdout=subprocess.PIPE) as saving:
        sh(*images, "import", "-", stdin=saving.stdout)
    replaced = [each for each in digests if each != name and digests[each] == digests.get(name)]
    if replaced:
        sh(*images, "remove", "--sync", *replaced)


def main(command):
    with tempfile.TemporaryDirectory() as name, podman_store(Path(name)):
        build_image(Path(name))
        with cluster_running(Path(name)) as started:
            print(f"The node {NODE_ADDRESS} has the image {IMAGE}. Its logs are in {name}.", file=sys.stderr)
            return subprocess.call(command, env=os.environ | started.variables)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["bash"]))
