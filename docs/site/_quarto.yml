project:
  type: website
  render: ["*.md", "docs/*.md", "figures/**/*.md", "nbs/**/*.ipynb"]

format:
  html: { theme: cosmo, toc: true, code-overflow: wrap, html-math-method: mathml }

website:
  title: twoview
  search: true
  sidebar:
    style: docked
    collapse-level: 2
    contents:
      - { text: Overview, href: index.md }
      - { text: Reading order, href: nbs/index.ipynb }
      - { section: Lessons, contents: "nbs/lessons/*.ipynb" }
      - section: Manual
        contents:
          - docs/own-data.md
          - docs/labels.md
          - docs/review.md
          - docs/reproducing.md
          - docs/api.md
          - docs/settings.md
          - docs/results.md
          - docs/performance.md
          - docs/departures.md
          - docs/run-format.md
          - docs/contributing.md
          - CHANGELOG.md
      - section: The papers' tables
        contents: [nbs/experiments/paper_recognition.ipynb, nbs/experiments/paper_localization.ipynb]
      - section: Reference
        contents:
          - nbs/api.ipynb
          - nbs/experiment.ipynb
          - nbs/predict.ipynb
          - nbs/presets.ipynb
          - nbs/cli.ipynb
          - { section: methods, contents: "nbs/methods/*.ipynb" }
          - { section: workflows, contents: "nbs/workflows/*.ipynb" }
          - { section: recognition, contents: "nbs/recognition/*.ipynb" }
          - { section: localization, contents: "nbs/localization/*.ipynb" }
          - { section: backbones, contents: "nbs/backbones/*.ipynb" }
          - { section: features, contents: "nbs/features/*.ipynb" }
          - { section: video, contents: "nbs/video/*.ipynb" }
          - { section: data, contents: "nbs/data/**/*.ipynb" }
          - { section: evaluation, contents: "nbs/evaluation/*.ipynb" }
          - { section: reports, contents: "nbs/reports/*.ipynb" }
          - { section: outputs, contents: "nbs/outputs/*.ipynb" }
          - { section: export, contents: "nbs/export/*.ipynb" }
          - { section: training, contents: "nbs/training/*.ipynb" }
          - { section: core, contents: "nbs/core/*.ipynb" }
