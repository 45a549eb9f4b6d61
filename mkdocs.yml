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
  - start.md
  - Using it:
      - model.md
      - quantize.md
      - matmuls.md
      - torch.md
      - fine-tuning.md
      - reproducible.md
      - bitsandbytes.md
      - kernels.md
      - nn.md
      - parallel.md
  - Extending it:
      - new-format.md
      - new-operation.md
      - new-backend.md
      - vectors.md
      - contributing.md
  - Reference:
      - cli.md
      - api.md
      - files.md
      - gguf.md
      - cpu.md
      - cuda.md
      - triton.md
      - vulkan.md
      - backends.md
      - spec.md
      - conformance.md
  - Design:
      - arithmetic.md
      - folded.md
      - architecture.md
  - Formats: [All formats: formats.md]
  - Operations: [All operations: operations.md]
  - Measurements:
      - performance.md
      - timings.md
      - quality.md
      - support.md
      - compatibility.md
  - glossary.md
