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
  - Reference:
      - reference/commands.md
      - reference/configuration.md
      - reference/file-formats.md
      - reference/problem-file.md
      - reference/estimates.md
      - reference/gpu-types.md
      - reference/kubernetes.md
      - reference/report.md
      - reference/replay.md
      - reference/size.md
      - reference/waiting.md
      - reference/metrics.md
      - reference/webhook.md
      - reference/mlflow-records.md
      - reference/database.md
      - reference/python.md
      - reference/api.md
      - reference/rules.md
      - reference/parameters.md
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
