# Runs HAProxy in a pod of the router's StatefulSet.
PATH=$PATH:/usr/sbin
if ! command -v haproxy > /dev/null; then
    echo "This image has no router. Build it with --build-arg ROUTER=yes." >&2
    exit 1
fi
# HAProxy needs whole names. A pod's first search domain is NAMESPACE.svc.CLUSTER_DOMAIN.
DOMAIN=${DOMAIN:-$(sed -n 's/^search \([^ ]*\).*/\1/p' /etc/resolv.conf)}
OTHER_POD=${OTHER_POD:-${POD%-*}-$((1 - ${POD##*-}))}
export DOMAIN OTHER_POD

haproxy -db -f "$(dirname "$0")/router.cfg" &
router=$!
# SIGTERM would cut the running requests, and SIGUSR1 lets them finish. The trap ends the first wait.
trap 'kill -USR1 $router; wait $router; exit $?' TERM
wait $router
