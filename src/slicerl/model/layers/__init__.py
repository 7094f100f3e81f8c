"""The modules of one decoder layer. `layer` puts them together.

Linear layers and activation functions are Haliax's and Levanter's. Whatever looks across tokens is
passed in as `Mixers`, so training, prefill and decoding run the same `Layer`.
"""
