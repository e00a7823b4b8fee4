"""Registers the training fixtures."""

from tests.support.training_fixtures import *  # noqa: F403
