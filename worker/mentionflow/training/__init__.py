"""Model training and evaluation.

`recipe` defines the configuration, `datasets` loads what it names with the readers in `corpus`, and `builder` runs
the `trainers` to write a model directory. `custom_data` creates recipes from a user's files.
`evaluation` scores models, `teacher` labels posts for distillation, and `papers` holds the optional methods.
"""
