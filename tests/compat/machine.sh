# shellcheck shell=bash
# Appliances in /srv, and an etcd on loopback, all in namespaces that end with the script that sources this.

readonly ETCD=127.0.0.1:12379
declare -A agents programs

# Runs the script again, with these arguments, in namespaces of its own.
isolate() {
    if [ -z "${BERTH_COMPAT_INSIDE:-}" ]; then
        if [ "$(id -u)" != 0 ] || [ ! -w /dev/loop-control ]; then
            fail "this cannot run: it needs root and loop devices"
        fi
        BERTH_COMPAT_INSIDE=1 exec unshare --mount --net --pid --fork --kill-child --mount-proc "$0" "$@"
    fi
    ip link set lo up
    mount -t tmpfs -o size=512m compat /srv
    trap clean_up EXIT
}

# No namespace confines loop devices.
clean_up() {
    local image
    for image in /srv/*/data/volumes/*/image; do
        [ ! -f "$image" ] || losetup --noheadings --output NAME --associated "$image" | xargs -r losetup -d
    done
}

fail() {
    echo "FAILED: $*" >&2
    tail -n 15 /srv/*/log >&2 2>/dev/null || true
    exit 1
}

# Runs a command until it succeeds.
await() {
    local deadline=$((SECONDS + 90))
    until "$@" >/dev/null 2>&1; do
        [ "$SECONDS" -lt "$deadline" ] || fail "waited in vain for: $*"
        sleep 0.05
    done
}

expect_equal() { [ "$2" = "$3" ] || fail "$1: expected '$3', found '$2'"; }

start_etcd() {
    etcd --data-dir /srv/etcd --listen-client-urls "http://$ETCD" --advertise-client-urls "http://$ETCD" \
        --listen-peer-urls http://127.0.0.1:12380 >/dev/null 2>&1 &
}

# usage: configure NODE [ETCD_PREFIX]
configure() {
    local dir=/srv/$1
    mkdir -p "$dir"
    {
        echo "node = \"$1\""
        for key in state run secrets volumes hooks; do echo "${key}_dir = \"$dir/$key\""; done
        printf '[local]\ndir = "%s"\n' "$dir/data"
        if [ -n "${2:-}" ]; then
            printf '[cluster]\netcd = ["%s"]\nprefix = "%s"\nsecret_key_file = "/srv/key"\n' "$ETCD" "$2"
        fi
    } >"$dir/berth.toml"
    (umask 077 && printf '%064d\n' 7 >/srv/key)
}

# usage: on NODE ARGUMENTS...   Runs the command line of the build that the node last started.
on() { "${programs[$1]}" --socket "/srv/$1/run/berth.sock" --timeout 90s "${@:2}"; }

# usage: start NODE PROGRAM
start() {
    programs[$1]=$2
    "$2" check --config "/srv/$1/berth.toml" >/dev/null || fail "$2 refuses the state of $1"
    "$2" run --config "/srv/$1/berth.toml" >>"/srv/$1/log" 2>&1 &
    agents[$1]=$!
    await is_ready "$1"
}

is_ready() { on "$1" plugin inspect local --json | grep -q '"state": "ready"'; }

has_no_problem() { on "$1" status | grep -q 'No problems'; }

# usage: end NODE TERM|KILL|shutdown
end() {
    if [ "$2" = shutdown ]; then on "$1" shutdown; else kill -s "$2" "${agents[$1]}"; fi
    wait "${agents[$1]}" 2>/dev/null || [ "$2" = KILL ] || fail "the agent of $1 ended with an error"
}
