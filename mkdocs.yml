site_name: gpuplan
theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from another site.
extra_css: [tables.css]
use_directory_urls: false  # The pages in site/ then open without a server.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Tutorial:
      - tutorial.md
  - Task guides:
      - guides/import.md
      - guides/report.md
      - guides/replay.md
      - guides/size.md
      - guides/connect.md
      - guides/slurm.md
      - guides/kubernetes.md
      - guides/kueue.md
      - guides/hardware.md
      - guides/prometheus.md
      - guides/operate.md
      - guides/monitor.md
      - guides/steer.md
      - guides/retrain.md
      - guides/prefect.md
      - guides/researchers.md
      - guides/python.md
      - guides/upgrade.md
      - guides/extend.md
  - Reference:  # MkDocs finds no title below a generated page's notice.
      - Commands: reference/commands.md
      - Configuration: reference/configuration.md
      - File formats: reference/file-formats.md
      - Problem files: reference/problem-file.md
      - Job descriptions and estimates: reference/estimates.md
      - GPU types: reference/gpu-types.md
      - Kubernetes reference: reference/kubernetes.md
      - The usage report: reference/report.md
      - Replay: reference/replay.md
      - Sizing: reference/size.md
      - Why a job waits: reference/waiting.md
      - Metrics and alerts: reference/metrics.md
      - Webhook: reference/webhook.md
      - Runs and models in MLflow: reference/mlflow-records.md
      - Database: reference/database.md
      - Python API: reference/python.md
      - HTTP API: reference/api.md
      - Rules and score: reference/rules.md
      - Scheduler parameters: reference/parameters.md
      - reference/compatibility.md
  - Explanation:
      - explanation/decision.md
      - explanation/scheduling.md
      - explanation/forecasting.md
      - models/run-time.md
      - models/priors.md
      - models/demand.md
      - explanation/architecture.md
      - benchmarks.md
