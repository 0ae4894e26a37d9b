# shellcheck shell=bash
# What must hold after each numbered section of the page, beyond the output that it shows. tests/walkthrough/follow
# sources this file.

# There is no registry to pull the page's image from.
prepare_machine() {
    local program
    mkdir -p /tmp/image/bin
    cp /bin/busybox /tmp/image/bin/
    for program in cat httpd sh touch; do ln -s busybox "/tmp/image/bin/$program"; done
    tar -C /tmp/image -cf /tmp/image.tar .
    podman import --change 'ENV PATH=/bin' /tmp/image.tar docker.io/library/busybox
}

await() {
    local deadline=$((SECONDS + 60))
    until "$@"; do
        [ "$SECONDS" -lt "$deadline" ] || fail "this never came true: $*"
        sleep 0.2
    done
}

fails() { ! "$@" || fail "this should have failed: $*"; }
prints() { [ "$("${@:2}")" = "$1" ]; }
json_has() { berth --json "${@:2}" | jq --exit-status "$1"; }
samba_serves() { prints "$3" smbclient -N -E "//localhost/$1" -c "get $2 -"; }
agent_is() { [ "/proc/$(</run/berth.pid)/exe" -ef "/opt/firmware/$1/berth" ]; }

shares_work() {
    await samba_serves documents letter.txt "Dear Ada"
    await samba_serves photos beach.jpg "sand and sea"
}

all_works() {
    shares_work
    await prints "sand and sea" curl --silent http://localhost:8080/beach.jpg
    await json_has '.problems == []' status
}

after_the_data_disk() {
    prints xfs findmnt --noheadings --output FSTYPE /data
}

after_the_agent() {
    agent_is current
    await test -s /data/volumes/identity
}

after_shares() {
    shares_work
    [[ $(findmnt --noheadings --output SOURCE /srv/documents | tail -n 1) == /dev/loop* ]]
    first_samba=$(pgrep --oldest -x smbd)
}

after_snapshots() {
    shares_work
    await json_has 'map(.name) == ["documents", "photos"]' volume ls
}

after_an_alert() {
    [ "$(df --block-size 1M --output=size /srv/documents | tail -n 1)" -gt 900 ]
    json_has '.problems == []' status
}

after_a_container_app() {
    all_works
    prints "$first_samba" pgrep --oldest -x smbd
    fails podman exec gallery touch /photos/other.jpg
}

after_a_firmware_upgrade() {
    agent_is next
    all_works
    fails prints "$first_samba" pgrep --oldest -x smbd
    prints "format 2" podman exec gallery cat /data/index
}

after_the_rollback() {
    agent_is current
    all_works
    json_has 'map(.name) == ["documents", "gallery-data", "photos"]' volume ls
}

after_back_to_the_first_release() {
    agent_is first
    shares_work
    echo "written under the first release" | smbclient -N //localhost/documents -c 'put - old.txt'
}

after_forward_again() {
    agent_is current
    all_works
    samba_serves documents old.txt "written under the first release"
    # shellcheck disable=SC2016 # the inner shell expands it
    prints "Dear Ada" berth exec "snapshot:$(berth schedule run hourly).documents" -- sh -c 'cat "$BERTH_PATH/letter.txt"'
}

after_power_off() {
    fails pgrep -x smbd
    fails pgrep -f '^berth run'
    fails grep -E ' /run/berth/|/dev/loop' /proc/self/mountinfo
    await prints "" losetup --associated /var/lib/nas-disk.img
}
