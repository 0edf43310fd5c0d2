"""From a job to a turn on a worker: admission, fair queueing, the policy, and stacking."""
