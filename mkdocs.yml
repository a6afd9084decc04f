site_name: taskdata
site_description: Exact, resumable batches of speech, images and text
# So that site/index.html can be read without a server.
use_directory_urls: false
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: /repository/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight:
      # The commands have no prompts, and would be shown as output.
      extend_pygments_lang: [{name: console, lang: bash}]
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/first-run.md
      - tutorials/recordings-to-transcripts.md
      - tutorials/first-plugin.md
  - Guides:
      - Train a model:
          - guides/pretrain.md
          - guides/fine-tune.md
          - guides/transcripts.md
          - guides/captions.md
          - guides/language-models.md
      - Decide what it sees:
          - guides/check-data.md
          - guides/mix.md
          - guides/blends.md
      - Use the result:
          - guides/evaluate.md
          - guides/export.md
      - Scale up:
          - guides/remote-data.md
          - guides/load-faster.md
          - guides/clusters.md
          - guides/gpus.md
      - Keep your own code:
          - guides/own-loop.md
          - guides/any-dataset.md
          - guides/from-fairseq.md
      - Extend taskdata:
          - guides/write-a-field.md
          - guides/write-a-criterion.md
          - guides/write-a-plugin.md
  - Concepts:
      - concepts/overview.md
      - plan.md
      - concepts/glossary.md
  - Reference:
      - Running:
          - reference/commands.md
          - reference/config.md
          - reference/training.md
          - reference/mixing.md
          - reference/evaluation.md
      - Data:
          - reference/data.md
          - reference/audio.md
          - reference/images.md
          - reference/text.md
          - reference/fields.md
          - reference/storage.md
          - reference/indexes.md
          - reference/limits.md
      - Batches:
          - reference/batches.md
          - reference/samplers.md
      - Models:
          - reference/models.md
          - reference/criteria.md
          - reference/optimizers.md
          - reference/exports.md
      - Python API:
          - reference/api/loading.md
          - reference/api/trained.md
          - reference/api/data-plugins.md
          - reference/api/storage-plugins.md
          - reference/api/training-plugins.md
          - reference/api/testing.md
      - Compatibility:
          - reference/plugins.md
          - reference/fairseq.md
          - reference/stored-formats.md
      - Measurements:
          - performance.md
          - reference/learning.md
  - Changelog: repository/CHANGELOG.md
  - Development: development.md
