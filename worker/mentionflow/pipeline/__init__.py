"""The pipeline and its stages. Nothing here depends on Kafka."""

from mentionflow.pipeline.isolation import BatchState, StageFailure
from mentionflow.pipeline.pipeline import Pipeline

__all__ = ["BatchState", "Pipeline", "StageFailure"]
