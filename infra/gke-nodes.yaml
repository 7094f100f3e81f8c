# For `gcloud container node-pools create --system-config-from-file`. See docs/tpus.md.
linuxConfig:
  # The TPU runtime of v5e and newer then starts and stops faster.
  transparentHugepageEnabled: TRANSPARENT_HUGEPAGE_ENABLED_ALWAYS
