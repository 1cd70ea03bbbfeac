#!/bin/bash
# The node of the test cluster: containerd, the kubelet and kube-proxy. cluster.py starts it in namespaces of its own.
#   cluster_node.sh WORK STORE ADDRESS CORES
# WORK holds the kubeconfig and gets the logs; STORE keeps containerd's images. The node ends when stdin does.
set -euo pipefail
work=$1 store=$2 address=$3 cores=$4
[ $$ = 1 ] || { echo "This needs a pid namespace of its own." >&2; exit 1; }
export CONTAINERD_ADDRESS=$work/containerd.sock CONTAINERD_NAMESPACE=k8s.io
hostname node

# Whatever the components write to fixed paths stays in memory, and goes with the mount namespace.
for folder in /run /var/lib /var/log; do
  mount -t tmpfs tmpfs $folder
done

# /sys still lists the machine's network devices. A new sysfs lists ours.
mkdir /run/sysfs
mount -t sysfs -o ro sysfs /run/sysfs
for folder in class/net devices/virtual/net; do
  mount --bind /run/sysfs/$folder /sys/$folder
done

# The scheduler gets the same number of cores on every machine.
mount -t tmpfs tmpfs /sys/devices/system/cpu
[ ! -d /sys/devices/system/node ] || mount -t tmpfs tmpfs /sys/devices/system/node
echo "0-$((cores - 1))" > /sys/devices/system/cpu/online
for ((core = 0; core < cores; core++)); do
  topology=/sys/devices/system/cpu/cpu$core/topology
  mkdir -p $topology
  echo $core > $topology/core_id
  echo 0 > $topology/physical_package_id
done

# No component can change a setting of the kernel. The kubelet would set these six, so it reads them from plain files.
for folder in /proc/sys /sys/module; do
  mount --bind $folder $folder
  mount -o remount,bind,ro $folder
done
while read -r setting value; do
  copy=$(mktemp -p /run)
  echo "$value" > "$copy"
  mount --bind -o ro "$copy" "/proc/sys/$setting"
done << END
kernel/keys/root_maxbytes 25000000
kernel/keys/root_maxkeys 1000000
kernel/panic 10
kernel/panic_on_oops 1
vm/overcommit_memory 1
vm/panic_on_oom 0
END
mount --make-rshared /

mkdir /run/pod-network
cat > /run/pod-network/pods.conflist << END
{
  "cniVersion": "1.0.0",
  "name": "pods",
  "plugins": [{
    "type": "bridge", "bridge": "pods", "isGateway": true, "hairpinMode": true,
    "ipam": {"type": "host-local", "subnet": "${address%.*}.0/24", "routes": [{"dst": "0.0.0.0/0"}]}
  }]
}
END
cat > /run/containerd.toml << END
version = 2
root = "$store"
grpc.address = "$CONTAINERD_ADDRESS"
# It collects garbage only at its start and when asked. During an import, that can take a layer that is needed.
[plugins."io.containerd.gc.v1.scheduler"]
deletion_threshold = 1000000
mutation_threshold = 0
[plugins."io.containerd.internal.v1.opt"]
path = "/run/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
disable_apparmor = true
disable_cgroup = true
restrict_oom_score_adj = true
cni = {bin_dir = "/usr/lib/cni", conf_dir = "/run/pod-network"}
END
cat > /run/kubelet.yaml << END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: $address
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
containerRuntimeEndpoint: unix://$CONTAINERD_ADDRESS
podLogsDir: $work/logs/pods
volumePluginDir: /run/volume-plugins
clusterDNS: [$address]
clusterDomain: cluster.local
resolvConf: ""
kubeReserved: {cpu: 100m}  # as on any real node, a pod cannot have every core
syncFrequency: 3s  # a changed Secret reaches its pods this soon, and not within a minute
# The rest keeps it from managing a machine that is not its own.
cgroupsPerQOS: false
enforceNodeAllocatable: []
evictionHard: {memory.available: 10Mi}
failSwapOn: false
imageGCHighThresholdPercent: 100
makeIPTablesUtilChains: false
maxOpenFiles: 4096
oomScoreAdj: 0
END

containerd --config /run/containerd.toml &> "$work/logs/containerd" &
until [ -S "$CONTAINERD_ADDRESS" ]; do
  kill -0 $!
  sleep 0.1
done
kubelet --config /run/kubelet.yaml --kubeconfig "$work/kubeconfig" --node-ip "$address" \
  --root-dir "$work/kubelet" --cert-dir /run/kubelet-certificates &> "$work/logs/kubelet" &
kubelet=$!
# With a zero, kube-proxy leaves that conntrack setting alone.
kube-proxy --kubeconfig "$work/kubeconfig" --proxy-mode iptables --cluster-cidr "${address%.*}.0/24" \
  --iptables-localhost-nodeports=false --oom-score-adj 0 --conntrack-max-per-core 0 \
  --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 &> "$work/logs/kube-proxy" &

cat > /dev/null

# The namespaces take the rest with them, but not the containers' cgroups, nor their layers in the store.
set +e
kill -KILL $kubelet
containers=$(ctr containers list --quiet)
for container in $containers; do
  (ctr tasks delete --force "$container"; ctr containers delete --keep-snapshot "$container"
   ctr snapshots delete "$container") &> /dev/null
done
# A container that was just starting may have had no task yet.
for container in $containers; do
  find /sys/fs/cgroup -type d -name "$container" -delete
done
rm -rf "$store/io.containerd.grpc.v1.cri"
