"""The times that the parts of a cluster get to shut down, in seconds. Whoever waits for a part must
be more patient than that part is, so each time is derived from the one that it has to outlast."""

#: What one process allows another beyond its time: for a message, a signal, and a busy node.
SLACK_SECONDS = 5.0
#: A job's SIGTERM may reach one node so long before another, to which that looks like a loss. So
#: after a loss our own SIGTERM waits, or the job's would be a second one, and spoil the saving.
SIGNAL_LAG_SECONDS = 1.0

# When a cluster is closed, or a group is given back. The user is waiting, so these are short.

#: For programs to end, between SIGTERM and SIGKILL.
STOP_SECONDS = 3.0
#: Then for a node's workers to close well. One that is busy is killed.
CLOSE_SECONDS = 0.5
#: The head waits for both, also after a loss, and a second for the nodes' last reports.
WIND_UP_SECONDS = SIGNAL_LAG_SECONDS + STOP_SECONDS + CLOSE_SECONDS + 1.0
#: The driver waits for that, and for the job to read its order and exit, before it cancels the job.
OBEY_SECONDS = WIND_UP_SECONDS + 2.5

# Before a walltime, when programs may have hours of work to save.

#: For programs to save their state, at most.
SAVE_SECONDS = 30.0
#: A job's first process waits for that, and for the ranks and then their launcher to exit. Then it
#: ends the launcher, which would wait for ever for a lost node.
LEAVE_SECONDS = SAVE_SECONDS + 2 * SLACK_SECONDS
#: The head waits for that before it cancels a job that was let go, or has lost a rank.
CANCEL_SECONDS = LEAVE_SECONDS + SLACK_SECONDS
#: The driver waits for that, and as long again for the batch system to take the job off its queue.
CONFIRM_SECONDS = 2 * CANCEL_SECONDS
#: A job that is still there so long after its programs were ended has been given more time.
OVERRUN_SECONDS = 4 * SAVE_SECONDS

# When the batch system ends a job, as at a pre-emption.

#: Between its SIGTERM and its SIGKILL. This is Slurm's default `KillWait`.
KILL_WAIT_SECONDS = 30.0
#: For programs to save their state, so that their node can still clear up. `hosting/wrapper.py`
#: cannot import this, and has a copy.
SIGNALLED_SECONDS = KILL_WAIT_SECONDS - SLACK_SECONDS

# When a warm process is no longer needed.

#: For MPI_Finalize, which waits for ranks that may have been killed. Whole, for `signal.alarm`.
FINALIZE_SECONDS = 3
