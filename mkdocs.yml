# Build the manual with `python3 scripts/docs.py`.
site_name: batchsender
site_dir: build/site
use_directory_urls: false  # so that the pages also work when opened as files
watch: [src, examples]

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The site fetches nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # These are the anchors that GitHub makes, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

hooks:
  - scripts/manual/linked_files.py
  - scripts/manual/api_coverage.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions:
              - griffe_sphinx  # reads the `#:` comment above an attribute
              - scripts/manual/attributes.py
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            group_by_category: false
            heading_level: 3
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Home: index.md
  - Tutorial:
      - tutorial/getting-started.md
      - tutorial/first-worker.md
  - How-to:
      - Send events:
          - how-to/handlers.md
          - how-to/synchronous.md
          - how-to/spool.md
          - how-to/several-destinations.md
          - how-to/types.md
          - how-to/formats.md
          - how-to/logging.md
      - Connect a destination:
          - how-to/kinesis.md
          - how-to/firehose.md
          - how-to/cloudwatch.md
          - how-to/sns.md
          - how-to/rabbitmq.md
          - how-to/rabbitmq-routing.md
          - how-to/kafka.md
          - how-to/http.md
          - how-to/partner-apis.md
      - Consume and relay messages:
          - how-to/queues.md
          - how-to/workers.md
          - how-to/outbox.md
          - how-to/routes.md
      - Run background jobs:
          - how-to/jobs.md
          - how-to/scheduled-jobs.md
          - how-to/hooks.md
          - how-to/django.md
      - Test and trace:
          - how-to/testing.md
          - how-to/tracing.md
      - Extend the library:
          - how-to/writing-handlers.md
          - how-to/writing-drivers.md
  - Reference:
      - reference/settings.md
      - reference/metrics.md
      - reference/cli.md
      - reference/glossary.md
      - Changelog: repository/CHANGELOG.md
      - Python API:
          - reference/api/overview.md
          - reference/api/sender.md
          - reference/api/handlers.md
          - reference/api/errors.md
          - reference/api/destinations.md
          - reference/api/monitoring.md
          - reference/api/queues.md
          - reference/api/jobs.md
          - reference/api/testing.md
          - reference/api/handler-toolkit.md
          - reference/api/driver-toolkit.md
      - Queue drivers:
          - reference/drivers/sql.md
          - reference/drivers/redis.md
          - reference/drivers/amqp.md
          - reference/drivers/sqs.md
          - reference/drivers/azure.md
          - reference/drivers/beanstalk.md
          - reference/drivers/file.md
  - Explanation:
      - explanation/guarantees.md
      - explanation/sending-policy.md
      - explanation/worker-failures.md
      - explanation/fault-campaigns.md
      - explanation/performance.md
      - explanation/architecture.md
