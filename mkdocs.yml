site_name: retrykit
strict: true
use_directory_urls: false  # so that the built site also opens from the disk
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            show_signature_annotations: true
            separate_signature: true
            filters: ["!^_", "!^model_"]
nav:
  - Start: index.md
  - tutorial.md
  - concepts.md
  - How-to:
      - how-to/take-a-payment-once.md
      - how-to/deliver-webhooks-in-order.md
      - how-to/respect-a-quota.md
      - how-to/survive-deploys.md
      - how-to/notice-a-missed-job.md
      - how-to/get-through-an-outage.md
      - how-to/test-your-tasks.md
      - how-to/move-to-a-policy.md
      - how-to/run-without-django.md
      - how-to/take-retrykit-out.md
  - Reference:
      - reference/settings.md
      - reference/policies.md
      - reference/commands.md
      - reference/json.md
      - reference/api.md
      - reference/protection.md
      - reference/tasks.md
      - reference/resuming.md
      - reference/functions.md
      - reference/testing.md
      - reference/sending.md
      - reference/guards.md
      - reference/order.md
      - reference/workflows.md
      - reference/console.md
      - reference/jobs.md
      - reference/requeues.md
      - reference/controls.md
      - reference/tracking.md
      - reference/alerts.md
      - reference/metrics.md
      - reference/deployment.md
      - reference/brokers.md
      - reference/privacy.md
      - reference/guarantees.md
      - reference/limits.md
  - benchmarks.md
  - architecture.md
