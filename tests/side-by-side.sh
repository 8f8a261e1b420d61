#!/bin/sh
# Runs two commands at once, and fails if either does. The second one's output comes at the end.
log=$(mktemp)
sh -c "exec $2" >"$log" 2>&1 &
beside=$!
trap 'kill "$beside"; exit 130' INT TERM
trap 'rm -f "$log"' EXIT

status=0
sh -c "exec $1" || status=$?
wait "$beside" || status=$?
cat "$log"
exit "$status"
