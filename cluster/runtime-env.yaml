# For `ray job submit --runtime-env`. tiif-ray must already be installed on every node.
# Put no credentials here: Ray shows a runtime environment to anyone who can list jobs.
env_vars:
  RAY_JOB_STOP_WAIT_TIME_S: "30"  # After `ray job stop`, the time to write records and scores.
  PYTHONUNBUFFERED: "1"
  VLLM_NO_USAGE_STATS: "1"
# Omitted from the upload, as is all that .gitignore matches. The installed tiif-ray is what runs.
excludes: [/tiif_ray, /runs]
