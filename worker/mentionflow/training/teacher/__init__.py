"""The multilingual teacher: a large encoder that labels unlabelled posts for the small models to learn from.

`recipe` turns a recipe into a self-contained job directory. `job` runs that directory on a GPU, without the
corpora or a network. `job` and the modules that it imports use only numpy, regex, scikit-learn, torch and
transformers, and also run on Python 3.12, because GPU images lag behind.
"""
