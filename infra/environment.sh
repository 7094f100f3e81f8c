# Sourced before `ray start` on each node of gcp.yaml. Every job and worker inherits it.
ulimit -n 65536
export RAY_worker_niceness=0
# `ray job stop` waits this long for a run to save. Ray's own 3 s are too few.
export RAY_JOB_STOP_WAIT_TIME_S=600
if [ -f ~/slicerl/infra/secrets.env ]; then
    set -a
    . ~/slicerl/infra/secrets.env
    set +a
fi
