# `python3 run.py docs` builds the site. tools/site adds the generated pages, and their entries
# under Formats and Operations.
site_name: samebits
site_description: Quantization kernels that give the same bits on every backend
copyright: The samebits authors, under the MIT licence
site_dir: build/site
# So that the site can be read from a folder, with no server.
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
hooks: [tools/site/hooks.py]
watch: [README.md, CONTRIBUTING.md]

theme:
  name: material
  font: false
  favicon: assets/icon.svg
  logo: assets/icon.svg
  features: [navigation.footer, content.code.copy]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: black
      toggle: {icon: material/weather-night, name: Dark theme}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: black
      toggle: {icon: material/weather-sunny, name: Light theme}
extra_css: [assets/site.css]
extra:
  polyfills: [assets/iframe-worker.js]

plugins:
  # Punctuation ends a word, so that a name is found within `sb.name(x)` or `$NAME/folder`.
  - search:
      separator: '[\s\-,:!?=\[\]{}()"''/$*+|^]+|\.(?!\d)|&\w+;|;'
  - offline

markdown_extensions:
  - attr_list
  - def_list
  - md_in_html
  - pymdownx.details
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - Home: index.md
  - Getting started: [Installing: start.md, CPU: cpu.md, Triton: triton.md, CUDA: cuda.md, Vulkan: vulkan.md]
  - Moving from bitsandbytes: bitsandbytes.md
  - What is promised: arithmetic.md
  - Using it:
      - model.md
      - api.md
      - folded.md
      - nn.md
      - cli.md
      - torch.md
      - parallel.md
      - files.md
  - Formats: [All formats: formats.md]
  - Operations: [All operations: operations.md]
  - Measurements:
      - support.md
      - performance.md
      - quality.md
  - Extending it:
      - architecture.md
      - spec.md
      - new-operation.md
      - backends.md
      - conformance.md
      - vectors.md
      - contributing.md
