"""`slicerl serve --tinker`: the Tinker SDK's protocol in front of the trainer's verbs."""
