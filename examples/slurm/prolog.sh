#!/bin/bash
# A Slurm prolog: before a job starts, check this node's own GPUs, and drain the node with the reason if they fail.
# In slurm.conf: Prolog=/etc/slurm/prolog.sh. It needs the whole node, so use it where jobs are exclusive.
#
# slurmd gives a prolog no PATH and none of your variables, so set these here.
export PATH=${PATH:-/usr/local/bin:/usr/bin:/bin}
RANKPROOF=${RANKPROOF:-/opt/rankproof/bin/rankproof}
FLAGS=${FLAGS:---backend nccl -g 8 -b 1G -e 1G --min-busbw 200}
REPORTS=${REPORTS:-/var/log/rankproof}
TEXTFILES=${TEXTFILES:-/var/lib/node_exporter/textfile_collector}

# rankproof's own limits add up to less than this, so that it can say what hung before it is ended.
LIMIT=180
TIMEOUTS="--start-timeout 45 -T 15 --explain-time 20"

drain() {
    scontrol update NodeName="$SLURMD_NODENAME" State=DRAIN Reason="rankproof $1"
    exit 1
}

mkdir -p "$REPORTS"
# A run that writes no report must not leave the last one's verdict standing.
rm -f "$REPORTS/prolog.json" "$TEXTFILES/rankproof.prom"
# shellcheck disable=SC2086
timeout --kill-after 30 "$LIMIT" "$RANKPROOF" perf all_reduce --local $TIMEOUTS $FLAGS --json "$REPORTS/prolog.json" \
    >"$REPORTS/prolog.txt" 2>"$REPORTS/prolog.err"
status=$?
if [ -d "$TEXTFILES" ] && [ -f "$REPORTS/prolog.json" ]; then
    "$RANKPROOF" report "$REPORTS/prolog.json" --prometheus "$TEXTFILES/rankproof.prom" >/dev/null
fi

# After bad usage (2) or too little evidence (3) the job may start.
case "$status" in
    0) ;;
    1) drain "$(tail -n 1 "$REPORTS/prolog.txt" | cut -c 3-)" ;;
    124 | 137) drain "did not end within $LIMIT s, or was killed (status $status)" ;;
    *) logger -t rankproof "the prolog's check gave no verdict (status $status): see $REPORTS" ;;
esac
exit 0
