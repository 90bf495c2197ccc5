"""Fairlane: a fair, multi-tenant, durable job queue."""

from fairlane._admin import Admin
from fairlane.executor.client import LeaseClient
from fairlane.executor.executor import Executor
from fairlane.executor.handlers import Fatal, Item, Retry, Snooze
from fairlane.executor.workflows.run import Run
from fairlane.ingest.producer import AsyncProducer, Producer
from fairlane.schemas import reports
from fairlane.schemas.errors import (
    ConfigError,
    Denied,
    FairlaneError,
    InvalidInput,
    ItemFailed,
    NotFound,
    PublishError,
    QueueFull,
    Refused,
    StepFailed,
    Unavailable,
)
from fairlane.schemas.functions import Function, Member
from fairlane.schemas.leases import ResultStatus

__all__ = [
    "Admin",
    "AsyncProducer",
    "ConfigError",
    "Denied",
    "Executor",
    "FairlaneError",
    "Fatal",
    "Function",
    "InvalidInput",
    "Item",
    "ItemFailed",
    "LeaseClient",
    "Member",
    "NotFound",
    "Producer",
    "PublishError",
    "QueueFull",
    "Refused",
    "ResultStatus",
    "Retry",
    "Run",
    "Snooze",
    "StepFailed",
    "Unavailable",
    "reports",
]
