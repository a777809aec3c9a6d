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
      - reference/problem-file.md
      - reference/python.md
      - reference/compatibility.md
  - Explanation:
      - explanation/decision.md
      - explanation/scheduling.md
      - explanation/forecasting.md
      - explanation/architecture.md
      - benchmarks.md
