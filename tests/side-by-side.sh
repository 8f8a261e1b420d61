#!/bin/sh
# Runs commands at once, and fails if one does. The first one's output shows as it comes, and the
# others' at the end.
first=$1 logs=$(mktemp -d) beside=
shift
for command; do
    count=$((${count:-0} + 1))
    sh -c "exec $command" >"$logs/$count" 2>&1 &
    beside="$beside $!"
done
trap 'kill $beside; exit 130' INT TERM
trap 'rm -r "$logs"' EXIT

status=0
sh -c "exec $first" || status=$?
for pid in $beside; do
    wait "$pid" || status=$?
done
cat "$logs"/*
exit "$status"
