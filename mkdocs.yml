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
