# Installs rayft on a cluster that has only Ray. From the root of a clone:
#   ray job submit --runtime-env jobs/runtime_env.yaml -- rayft train jobs/quickstart.yaml
# Put no key here: Ray shows this file's content to everyone who can see the job.
working_dir: .
pip:
  # This names Ray's version too, which must be the cluster's own.
  - --constraint ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/constraints.txt
  - ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}
env_vars:
  # Time to save after `ray job stop`. Ray's own is 3 seconds.
  RAY_JOB_STOP_WAIT_TIME_S: "120"
config:
  setup_timeout_seconds: 1800
