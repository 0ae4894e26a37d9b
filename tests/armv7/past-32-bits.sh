# shellcheck shell=bash disable=SC2154
# Sizes and dates that do not fit 32 bits. scripts/volume-life reads this while its agent runs.

expect() { [ "$2" = "$3" ] || fail "$1 is $2, not $3"; }
size_of() { berth volume inspect "$1" --json | jq .size_bytes; }
far=$((4 * 1024 * 1024 + 7))

berth volume create large --size 5GiB --block --param thin=true
device=$(berth mount large --for writer)
expect "the device's size" "$(blockdev --getsize64 "$device")" $((5 << 30))
echo "past 4 GiB" | dd of="$device" bs=1K seek=$far conv=fsync status=none
berth volume expand large --size 9GiB
expect "the device's new size" "$(blockdev --getsize64 "$device")" $((9 << 30))
berth unmount --for writer

berth schedule set daily large --every 24h --keep-last 1
berth schedule run daily
snapshot=$(berth snapshot ls --json | jq -r '.[-1].name')
expect "the year in the snapshot's name" "${snapshot:0:10}" daily-2040
expect "the year of the last event" "$(berth events --json | jq -r '.[-1].time[:4]')" 2040

# The kernel dates files by the real clock. A 32-bit `stat` fails on these.
kill -KILL "$agent"
wait "$agent" 2>/dev/null || true
find "$work"/state* -exec touch --date 2040-06-01 {} +
start_agent

berth volume create copy --block --from-snapshot "$snapshot"
expect "the copy's size" "$(size_of copy)" $((9 << 30))
device=$(berth mount copy --for reader)
expect "the copy's data" "$(dd if="$device" bs=1K skip=$far count=1 status=none | tr -d '\0')" "past 4 GiB"
berth unmount --for reader
expect "the list of problems" "$(berth status --json | jq -c .problems)" "[]"

berth schedule rm daily
berth snapshot ls --json | jq -r '.[].name' | while read -r name; do berth snapshot rm "$name"; done
berth volume rm copy
berth volume rm large
echo "PASSED: 9 GiB, in the year 2040"
