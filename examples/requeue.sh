# shellcheck shell=bash
# For sbatch scripts to source. `run_and_requeue COMMAND...` runs a training command, and then:
#
#   finished            ends the job
#   stopped and saved   requeues it
#   failed              requeues it, unless it has failed more than MAX_RETRIES times in a row
#
# Neither srun nor torchrun passes on the ranks' exit codes reliably, so the run reports by file.

run_and_requeue() {
    local state=${OUT:?}/slurm-$SLURM_JOB_ID cancelled=false status failures
    mkdir -p "$OUT"
    rm -f "$state.status"

    # SIGTERM is scancel, or SLURM preempting the job, which it requeues by itself. This shell
    # must outlive the save, because SLURM ends the ranks as soon as it exits.
    trap 'cancelled=true' TERM
    trap : USR1
    "$@" --exit-status-file "$state.status" &
    while [[ -n $(jobs -pr) ]]; do wait || true; done

    status=$(cat "$state.status" 2>/dev/null || true)
    if [[ $status == finished ]] || $cancelled; then
        return 0
    elif [[ $status == stopped ]]; then
        rm -f "$state.failures"
    else
        failures=$(($(cat "$state.failures" 2>/dev/null || echo 0) + 1))
        echo "$failures" >"$state.failures"
        if ((failures > ${MAX_RETRIES:-3})); then
            echo "giving up: job $SLURM_JOB_ID has failed $failures times in a row" >&2
            return 1
        fi
    fi
    echo "requeueing job $SLURM_JOB_ID"
    scontrol requeue "$SLURM_JOB_ID"
}
