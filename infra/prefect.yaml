# prefect deploy --prefect-file infra/prefect.yaml --all
#
# Each run reads the jobs file anew, so changing the jobs needs no new deployment.
name: orbit

# The code is installed where the worker runs.
pull: []

deployments:
  - name: nightly
    entrypoint: flows.nightly.jobs_flow
    parameters:
      jobs: s3://YOUR-BUCKET/orbit/jobs.toml
    # No concurrency_limit: the store's lock keeps runs apart, and a crash frees it.
    schedules:
      - cron: "0 2 * * *"
        timezone: Europe/Berlin
    work_pool:
      name: orbit
      job_variables:
        env:
          # A worker's own working directory must not hide the package.
          PYTHONSAFEPATH: "1"
